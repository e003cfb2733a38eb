import dataclasses
import json

import pytest

from fusion.algebra.epilogue import Epilogue
from fusion.capability import CapabilityTable
from fusion.errors import UsageError
from fusion.miopen.phrasing import phrase
from fusion.miopen.portable.question import Outcome, Row
from fusion.miopen.table_file import TableFile
from fusion.targets import find_target
from tests.miopen.support import problem

KEY = "float32 x=1x4x6x7 w=8x4x3x3 pad=1x1 stride=1x1 dilation=1x1 conv+bias+RELU NCHW"


@pytest.fixture
def path(tmp_path):
    rows = {KEY: Row(Outcome.SUPPORTED, solver="S"), "another": Row(Outcome.NO_SOLVER)}
    TableFile("gfx90a", {"version": "3.4.0"}, rows).save(tmp_path / "table.json")
    return tmp_path / "table.json"


def open_table(path, target="gfx90a"):
    return CapabilityTable(find_target(target), kernels="miopen", table=path)


def test_it_is_sorted_json_with_a_row_a_line(path):
    document = json.loads(path.read_text())
    assert json.dumps(document) == json.dumps(document, sort_keys=True)
    assert (
        f'    "{KEY}": {{"evidence": "compiled", "outcome": "supported", "solver": "S"}}\n'
        in path.read_text()
    )


def test_it_decides_without_rocm(path, no_miopen):
    table = open_table(path, "MI210:xnack-")
    assert table.ask(problem()).kernel == "S"
    missing = table.ask(problem(batch=2))
    assert not missing.supported and not missing.certain and "no row" in missing.reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(path, encoding):
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert open_table(path).ask(problem()).supported


@pytest.mark.parametrize("target", ["gfx1030", "gfx90a:xnack+"])
def test_another_target_is_refused(path, target):
    with pytest.raises(UsageError, match="is for gfx90a, not for gfx"):
        open_table(path, target)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1\n}', "", "not a usable capability table"),
        ('  "rows"', '<<<<<<< HEAD\n  "rows"', "merge conflict; write it again"),
        ("{", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ('"rows"', "rows", "not valid JSON at line 4"),
        ("fuse-capability-table", "other", "did not write it"),
        ('"version": 1', '"version": 2', "format version is 2"),
        ('"rows"', '"lines"', "'rows' is missing"),
        ('"gfx90a"', '"chip"', "unknown target"),
        ('"no-solver"', '"maybe"', "row 'another'"),
        ('"no-solver"', "true", "row 'another'"),
        ('"compiled"', '"guessed"', "evidence"),
        ("another", KEY, "appears twice"),
        ("{", "[" * 100_000, "not a usable"),
    ],
    ids=lambda text: text[:20],
)
def test_damage_anywhere_is_refused(path, old, new, message):
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=message):
        open_table(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(UsageError, match="cannot read the table"):
        open_table(tmp_path / "absent.json")


def test_the_key_holds_every_field():
    question = phrase(problem(8, Epilogue(activation="LeakyRelu", parameters=(0.1,))), "NCHW")
    assert "LEAKYRELU(0.1,0)" in question.key
    changed = []
    for name, value in dataclasses.asdict(question).items():
        if isinstance(value, tuple):
            others = [(*value[:axis], 9, *value[axis + 1 :]) for axis in range(len(value))]
        else:
            others = [
                "other" if isinstance(value, str) else not value if isinstance(value, bool) else value + 1e-8
            ]
        changed += [dataclasses.replace(question, **{name: other}) for other in others]
    assert len({each.key for each in [question, *changed]}) == len(changed) + 1
