"""The oldest and the newest ONNX Runtime that the provider takes, and the real header."""

import json
import subprocess
import sys

import pytest

from fusion.ort.c_api import API_VERSION, CALLBACKS, FUNCTIONS
from tests.ort.support import run
from tests.support import installed

pytestmark = pytest.mark.ci

OLDEST, FRIGATES, FIRST_WITH_NAMES, NEWEST = "1.24.1", "1.24.4", "1.25.0", "newest"


def folder_of(name):
    return installed("FUSE_TEST_ONNXRUNTIMES", "the releases of ONNX Runtime that .ci/run installs") / name


def run_on(release, *arguments):
    variables = {} if release == NEWEST else {"PYTHONPATH": folder_of(release)}
    return run(sys.executable, "-m", *arguments, timeout=1200, **variables)


def test_each_index_and_count_of_arguments_is_the_headers():
    source = f"""
        #include <cstddef>
        #include <onnxruntime_c_api.h>
        template <class R, class... Each> constexpr int count(R (*)(Each...)) {{ return sizeof...(Each); }}
        static_assert(ORT_API_VERSION == {API_VERSION});
    """
    for struct, members in (FUNCTIONS | CALLBACKS).items():
        for name, (index, count) in members.items():
            source += f"static_assert(offsetof({struct}, {name}) == {index} * sizeof(void*));\n"
            source += f"static_assert(count(decltype({struct}::{name}){{}}) == {count});\n"
    include = folder_of("cpp") / "include/onnxruntime/core/session"
    command = ["c++", "-std=c++20", "-fsyntax-only", "-I", include, "-x", "c++", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize(
    ("release", "topics"),
    [(FRIGATES, ("prefer", "graphs", "host")), (FIRST_WITH_NAMES, ("provider", "prefer"))],
)
def test_the_providers_tests_on_an_older_release(release, topics):
    run_on(release, "pytest", "-q", "-p", "no:cacheprovider", *(f"tests/ort/test_{it}.py" for it in topics))


@pytest.mark.parametrize("release", [OLDEST, NEWEST])
def test_onnxs_node_tests_pass_wherever_they_pass_on_the_cpu(release):
    outcome = json.loads(run_on(release, "tests.ort.node_cases").stdout.splitlines()[-1])
    assert release in (outcome["release"], NEWEST)
    assert outcome["failures"] == {}
    assert outcome["launched"] > 900
