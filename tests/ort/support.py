"""Sessions of the real ONNX Runtime, and programs in a process of their own."""

import os
import subprocess
import sys
import textwrap

import onnxruntime

from tests.runtime.models import noise, parse
from tests.support import REPOSITORY

US, CPU = "FusionExecutionProvider", "CPUExecutionProvider"
X = noise(1, 8, 5, 6)
FUSE = (sys.executable, REPOSITORY / "cli.py")
EXEC = (*FUSE, "exec", "--device", "emulator", "--")
WHOLLY_OURS = "runs on emulated gfx1102, with 0 nodes on the CPU"
WITH_NONZERO = parse(
    "g (float[n, 8, h, w] x) => (int64[4, k] y) { c = Conv(x, W) r = Relu(c) [where] y = NonZero(r) }",
    W=noise(8, 8, 3, 3),
)

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, onnxruntime
from tests.runtime.models import assert_matches, noise, two_convs

FEED = {"x": noise(1, 8, 5, 6)}

def load(**options):
    return onnxruntime.InferenceSession(two_convs().SerializeToString(), **options)

def check(session):
    assert_matches(session.run(None, FEED), two_convs(), FEED)
"""


def load(model, options=None, **keywords):
    return onnxruntime.InferenceSession(model.SerializeToString(), options, **keywords)


def options_with(**entries):
    options = onnxruntime.SessionOptions()
    for name, value in entries.items():
        setattr(options, name, value)
    return options


def program(text):
    return PRELUDE + textwrap.dedent(text)


def run(*command, status=0, cwd=REPOSITORY, timeout=120, **variables):
    result = subprocess.run(
        [*map(str, command)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def our_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("fuse: ")]
