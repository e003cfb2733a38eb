"""Fills the code cache with no GPU, by loading a session on a device that only collects its kernels."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

from fusion.errors import ModelError
from fusion.files.guard import Guard
from fusion.files.output import write_file
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import compiler_for
from fusion.runtime.devices.protocol import Device, Memory
from fusion.runtime.session import InferenceSession, Stats
from fusion.support.progress import Progress, silent
from fusion.targets import Target

_DUMPED_NAME = re.compile(r"[0-9]{3,}-[A-Za-z0-9-]*\.(hip|hsaco|cubin)")


class Collector:
    """As much of a `Device` as a session needs until its first run."""

    def __init__(self, target: Target) -> None:
        self.name, self.target = target.name, target
        self.location = (Memory.ROCM if target.is_amd else Memory.CUDA, 0)
        self.compiler = compiler_for(target)
        self.code_objects: dict[Kernel, bytes] = {}

    def load(self, kernel: Kernel, code: bytes) -> Any:
        self.code_objects[kernel] = code

    def add(self, model: object, progress: Progress = silent, *, fp16: bool = False) -> Stats:
        device = cast(Device, self)
        with InferenceSession(model, device, kernels="hip", fp16=fp16, progress=progress) as session:
            return session.stats

    def dump(self, folder: Path) -> None:
        """Each kernel's source and code object, in a folder that `prepare_dump` has seen."""
        suffix = "hsaco" if self.target.is_amd else "cubin"
        for index, kernel in enumerate(sorted(self.code_objects, key=str)):
            stem = f"{index:03}-{re.sub(r'[^A-Za-z0-9]+', '-', str(kernel)).strip('-')[:150]}"
            write_file(folder / f"{stem}.hip", [self.compiler.source(kernel).encode()])
            write_file(folder / f"{stem}.{suffix}", [self.code_objects[kernel]])


def prepare_dump(folders: Collection[Path], guard: Guard) -> None:
    """The kernels are not known yet, so every file that is named like a dumped one counts as an output."""
    for path in (path for folder in folders for path in folder.glob("*")):
        if _DUMPED_NAME.fullmatch(path.name):
            guard.claim(path)
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ModelError(f"cannot write to {folder}: {error.strerror}") from error
