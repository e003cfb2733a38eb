"""Against Debian's two libMIOpen on the stand-in device: kernels are compiled, and none is executed."""

import ctypes
import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from fusion.algebra.epilogue import Epilogue
from fusion.capability import CapabilityTable
from fusion.commands import main
from fusion.errors import DeviceError
from fusion.miopen import standin
from fusion.miopen.grid import EPILOGUES, grid_row
from fusion.miopen.phrasing import phrase
from fusion.miopen.portable import binding
from fusion.miopen.probe import Probe
from fusion.miopen.remote import bundle
from fusion.targets import find_target
from tests.miopen.support import problem
from tests.support import installed, prefix_of

pytestmark = pytest.mark.ci

BUILT, NOT_BUILT, NO_SOLVER = "supported", "not-built", "no-solver"
# On gfx900 and gfx1030, then on gfx1102. What does not build is Winograd, which Debian strips.
EXPECTED = {
    ("float32", "3x3", "Relu", "NCHW"): (BUILT, NOT_BUILT),
    ("float32", "7x7 stride 2", "Relu", "NCHW"): (BUILT, NOT_BUILT),
    ("float32", "3x3", "Leaky", "NCHW"): (BUILT, NOT_BUILT),
    ("float32", "3x3 depthwise", "Relu", "NCHW"): (BUILT, NO_SOLVER),
    ("float32", "3x3", "Relu6", "NCHW"): (BUILT, NO_SOLVER),
    ("float32", "1x1", "Relu", "NCHW"): (NOT_BUILT, NOT_BUILT),
    ("float16", "3x3", "Relu", "NCHW"): (NO_SOLVER, NO_SOLVER),
    ("float32", "3x3", "Relu", "NHWC"): (NO_SOLVER, NO_SOLVER),
    ("float32", "3x3", "Z+Relu", "NCHW"): (NO_SOLVER, NO_SOLVER),
    ("float16", "3x3", "Z+Relu", "NHWC"): (NO_SOLVER, NO_SOLVER),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSE_CACHE_DIR", str(tmp_path / "cache"))


def layer(dtype, name, epilogue):
    return grid_row(dtype, name)[list(EPILOGUES).index(epilogue)]


@pytest.mark.parametrize(("target", "column"), [("gfx900", 0), ("gfx1030", 0), ("gfx1102", 1)])
def test_verdicts(enter, target, column):
    questions = {case: phrase(layer(*case[:3]), case[3]) for case in EXPECTED}
    probe = Probe(find_target(target), via=enter)
    probe.learn(questions.values())
    rows = {case: probe.rows[question.key] for case, question in questions.items()}
    assert {case: row.outcome.value for case, row in rows.items()} == {
        case: outcomes[column] for case, outcomes in EXPECTED.items()
    }
    for row in rows.values():
        if row.supported:
            assert (row.solver, row.evidence) == ("ConvOclDirectFwdFused", "compiled")
        elif row.outcome.value == NOT_BUILT:
            assert "Winograd" in row.solver and row.message.startswith("Failed to load kernel source")


def test_kernels_that_build_but_cannot_be_right(enter):
    table = CapabilityTable(find_target("gfx1030"), kernels="miopen", via=enter)
    clamp = replace(layer("float32", "3x3", "Relu"), epilogue=Epilogue(activation="Clip", parameters=(-1, 1)))
    assert re.search("any activation code|undeclared identifier", table.ask(clamp).reason)  # 6.4, 7.2
    assert "ignores groups" in table.ask(layer("float32", "3x3 depthwise", "Relu")).reason

    library = next(Path(enter).parent.glob("usr/lib/*/libMIOpen.so.1")).read_bytes()
    entry = library.index(b"MIOpenConvUniBatchNormActiv(")
    source = library[library.rindex(b"MIT License", 0, entry) : library.index(b"MIT License", entry)]
    assert b"MLO_N_INPUTS" in source and b"MLO_GROUP_COUNTS" in library
    assert b"MLO_GROUP_COUNTS" not in source, "the kernel has learned of groups: trust it again"


def test_plain_convolutions_build_in_immediate_mode(enter):
    verdict = CapabilityTable(find_target("gfx1102"), kernels="miopen", via=enter).ask(problem(8, Epilogue()))
    assert verdict.supported and re.match("Conv|Gemm", verdict.kernel)


def test_a_broken_compiler_is_an_error_until_it_is_mended():
    enter, question = prefix_of("ROCm 6.4"), phrase(layer("float32", "3x3", "Relu"), "NCHW")
    with pytest.raises(DeviceError, match="compiles nothing: cannot find ROCm device library"):
        Probe(find_target("gfx1030"), via=f"{enter} env ROCM_PATH=/tmp").learn([question])
    probe = Probe(find_target("gfx1030"), via=enter)
    probe.learn([question])
    assert probe.rows[question.key].supported


def test_resnet50_fuses_in_part_and_its_table_decides_alike(enter, tmp_path):
    def fuse(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "--target", "gfx1030"])
        assert result.exit_code == 0, result.output
        return result.output

    model = installed("FUSE_TEST_CORPUS", "real models") / "light_resnet50.onnx"
    assert "ConvOclDirectFwdFused" in fuse(
        model, "-o", tmp_path / "probed.onnx", "--kernels", "miopen", "--via", enter, "--explain"
    )
    assert ": 0 probed" in fuse("probe", model, "--via", enter, "-o", tmp_path / "table.json")
    fuse(model, "-o", tmp_path / "read.onnx", "--kernels", "miopen", "--table", tmp_path / "table.json")

    nodes = onnx.load(tmp_path / "probed.onnx").graph.node
    assert nodes == onnx.load(tmp_path / "read.onnx").graph.node
    taps = {"Conv": [], "FusedConv": []}
    for node in nodes:
        if node.op_type in taps:
            taps[node.op_type].append(onnx.helper.get_node_attr_value(node, "kernel_shape")[0])
    # For the 3x3 layers on small maps, as for every 1x1, MIOpen prefers the Winograd that Debian strips.
    assert sorted(taps["FusedConv"]) == [3] * 9 + [7]
    assert sorted(taps["Conv"]) == [1] * 36 + [3] * 7


def test_the_executor(enter):
    arguments = (standin.build_stand_in(), standin.describe_chip(find_target("gfx1030")))
    program = bundle(f"{Path(__file__).with_name('on_the_stand_in.py').read_text()}\nmain(*{arguments!r})")
    ran = subprocess.run([enter, "python3", "-"], input=program, capture_output=True, check=False)
    assert ran.returncode == 0 and b"No invoker" not in ran.stderr, ran.stderr.decode()
    seen = json.loads(ran.stdout)
    # One launch each, on the node's own x, w, y and bias. The last is on a second handle.
    assert seen["nodes"] == [
        {"launches": 1, "buffers": [[node, role] for role in range(4)]} for node in (0, 1, 0, 2)
    ]
    assert seen["plain"] >= 2
    assert seen["threaded"] == 8 * 3 * 20 * (1 + seen["plain"])


def test_constants_agree_with_the_headers(enter):
    source = standin.SOURCE.read_text()
    facts = {
        **{f"offsetof(hipDeviceProp_t, {n})": v for n, v in re.findall(r"OFFSET_(\w+) = (\d+)", source)},
        **{f"hipDeviceAttribute{n}": v for n, v in re.findall(r"ATTRIBUTE_(\w+) = (\d+)", source)},
        **{f"miopenActivation{n}": v for n, v in binding.ACTIVATION_MODES.items() if v < 10},
        **{f"miopenTensor{n}": v for n, v in binding.TENSOR_LAYOUTS.items()},
        "sizeof(hipDeviceProp_tR0600)": re.search(r"PROPERTIES_SIZE = (\d+)", source)[1],
        "sizeof(hipDeviceProp_t)": binding.PROPERTIES_SIZE,
        "offsetof(hipDeviceProp_tR0600, gcnArchName)": binding.ARCH_OFFSET,
        "offsetof(hipDeviceProp_tR0600, multiProcessorCount)": binding.UNITS_OFFSET,
        "offsetof(hipDeviceProp_tR0600, integrated)": binding.INTEGRATED_OFFSET,
        "sizeof(miopenConvSolution_t)": ctypes.sizeof(binding.Solution),
        "offsetof(miopenConvSolution_t, solution_id)": binding.Solution.id.offset,
        "offsetof(miopenConvSolution_t, workspace_size)": binding.Solution.workspace.offset,
        "miopenHalf": binding.DATA_TYPES["float16"],
        "miopenFloat": binding.DATA_TYPES["float32"],
        "miopenStatusBadParm": binding.BAD_PARAMETER,
        "miopenStatusNotImplemented": binding.NOT_IMPLEMENTED,
        "miopenStatusUnsupportedOp": binding.UNSUPPORTED_OP,
    }
    # miopen.h is C but for one struct that lacks its typedef.
    typedef = "typedef struct miopenTensorArgument_t miopenTensorArgument_t;"
    assertions = "".join(f'_Static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    includes = [f"#include <{name}.h>" for name in ("stdbool", "hip/hip_runtime_api", "miopen/miopen")]
    program = "\n".join([typedef, *includes, assertions])
    compiler = [enter, "gcc", "-std=gnu17", "-D__HIP_PLATFORM_AMD__", "-fsyntax-only", "-x", "c", "-"]
    subprocess.run(compiler, input=program, text=True, check=True)


def test_signatures_agree_with_the_header(enter):
    def letter(parameter):
        if "*" in parameter or re.search(r"(Descriptor|Handle|Args|Queue)_t", parameter):
            return "p"
        scalars = {"size_t": "z", "uint64_t": "u", "double": "d"}
        return next((code for name, code in scalars.items() if name in parameter), "i")

    header = re.sub(r"(?s)/\*.*?\*/", "", (Path(enter).parent / "usr/include/miopen/miopen.h").read_text())
    declared = {
        name: "".join(map(letter, parameters.split(",")))
        for name, parameters in re.findall(r"miopenStatus_t\s+miopen(\w+)\(([^)]*)\)", header)
    }
    assert binding.SIGNATURES.items() - declared.items() <= {("ExecuteFusionPlan_v2", "ppppppppz")}
