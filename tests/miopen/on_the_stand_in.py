"""Runs inside the root, without NumPy: the executor on the real library. Prints what it saw as JSON."""

import ctypes
import json
import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fusion.miopen.portable.binding import Library
from fusion.miopen.portable.examiner import StandIn, isolate
from fusion.miopen.portable.executor import Handle
from fusion.miopen.portable.plans import Buffers
from fusion.miopen.portable.question import Question

FUSED = Question("float32", "NCHW", (1, 8, 28, 28), (16, 8, 3, 3), (1, 1), bias=True, activation="RELU")
PLAIN = Question("float32", "NHWC", (1, 8, 28, 28), (16, 8, 3, 3), (1, 1), bias=True, bias_apart=True)


def buffers(node):
    return Buffers(*((node + 1) << 40 | role << 32 for role in range(6)))


def observe(stand_in, library):
    def launch(call):
        before = stand_in.launches
        call()
        words = struct.unpack("64Q", (ctypes.c_char * 512).in_dll(stand_in.library, "standin_arguments").raw)
        addresses = sorted([(word >> 40) - 1, word >> 32 & 0xFF] for word in words if word >> 40)
        return {"launches": stand_in.launches - before, "buffers": addresses}

    def work(node):
        for handle in (first, second, Handle(library)):
            for question in (FUSED, PLAIN):
                call = handle.bind(question, buffers(node))
                for _ in range(20):
                    call()

    first, second = Handle(library), Handle(library)
    nodes = [first.bind(FUSED, buffers(0)), first.bind(FUSED, buffers(1)), second.bind(FUSED, buffers(2))]
    seen = {"nodes": [launch(nodes[index]) for index in (0, 1, 0, 2)]}
    seen["plain"] = launch(first.bind(PLAIN, buffers(3)))["launches"]
    first.check_compiler()  # The probe's control experiment raises nothing in a sound installation.
    before = stand_in.launches
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    return {**seen, "threaded": stand_in.launches - before}


def main(binary, chip):
    with tempfile.TemporaryDirectory() as folder:
        isolate(Path(folder))
        del os.environ["MIOPEN_LOG_LEVEL"]
        Path(folder, "standin.so").write_bytes(binary)
        stand_in = StandIn(f"{folder}/standin.so", *chip)
        library = Library("libMIOpen.so.1", stand_in.library)
        stand_in.take_over_compiling(library)
        print(json.dumps(observe(stand_in, library)))
