"""Code objects: from the disk if they are there, else compiled in parallel."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import Compiler
from fusion.runtime.disk_cache import DiskCache
from fusion.support.progress import Progress, silent

FOLDER = "code-v1"
MAX_COMPILERS = 16
"""Each takes 150 MiB or more, and a container sees all of its host's cores."""


def build(compiler: Compiler, source: str) -> tuple[bytes, bool]:
    """The code object, and whether it had to be compiled."""
    cache, key = DiskCache(FOLDER), _key(compiler, source)
    if (code := cache.get(key)) is not None:
        return code, False
    code = compiler.compile(source)
    cache.put(key, code)
    return code, True


def build_all(
    compiler: Compiler, kernels: Iterable[Kernel], progress: Progress = silent
) -> Iterator[tuple[Kernel, bytes, bool]]:
    """Each distinct kernel, with what `build` returns for it."""
    cache, missing = DiskCache(FOLDER), {}
    for kernel in dict.fromkeys(kernels):
        source = compiler.source(kernel)
        if (code := cache.get(_key(compiler, source))) is None:
            missing[kernel] = source
        else:
            yield kernel, code, False
    if not missing:
        return
    progress("Compiling kernels", 0, len(missing))
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_COMPILERS))
    try:
        results = pool.map(lambda source: build(compiler, source), missing.values())
        for done, (kernel, result) in enumerate(zip(missing, results, strict=True), 1):
            progress("Compiling kernels", done, len(missing))
            yield kernel, *result
    finally:
        pool.shutdown(cancel_futures=True)


def is_cached(compiler: Compiler, kernel: Kernel) -> bool:
    return DiskCache(FOLDER).get(_key(compiler, compiler.source(kernel))) is not None


def _key(compiler: Compiler, source: str) -> str:
    return f"{compiler.identity}\n{source}"
