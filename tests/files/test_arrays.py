from pathlib import Path

import numpy as np
import pytest

from fusion.errors import UsageError
from fusion.files.arrays import read_inputs

A = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("lr=1.npy", np.asfortranarray(A).astype(">f4"))
    np.save("scalar.npy", np.int64(3))
    np.save("objects.npy", np.array([{}]))
    np.savez("both.npz", x=A, y=-A)
    Path("short.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("empty.npy").touch()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["x=a.npy"], {"x": A}),
        (["a.npy"], {"x": A}),
        (["lr=1.npy"], {"x": A}),
        (["a=b:0=lr=1.npy"], {"a=b:0": A}),
        (["both.npz"], {"x": A, "y": -A}),
        (["y=both.npz", "x=scalar.npy"], {"x": np.array(3), "y": -A}),
    ],
)
def test_arrays_come_in_native_layout(arguments, expected):
    arrays = read_inputs(arguments, list(expected))
    assert arrays.keys() == expected.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
        assert array.flags.c_contiguous


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["z=a.npy"], "no input 'z'; its inputs are 'x', 'y'"),
        (["a.npy"], "write --input NAME=a.npy"),
        (["x=a.npy", "both.npz"], "'x' is given twice"),
        (["x=absent.npy"], "cannot read absent.npy"),
        *(([f"x={name}.npy"], "not a whole .npy") for name in ("objects", "short", "empty")),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        read_inputs(arguments, ["x", "y"])
