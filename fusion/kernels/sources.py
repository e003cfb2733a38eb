"""The kernel files in `source/`, each as one text."""

import functools
import re
from pathlib import Path

SOURCE_FOLDER = Path(__file__).parent / "source"

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@functools.cache
def flattened(name: str, is_amd: bool = True, extra_headers: Path | None = None) -> str:
    """A kernel file with each header that it needs pasted in, once."""
    seen = {"nvidia.h"} if is_amd else {"amd.h", "hip_builtins.h"}
    folders = [SOURCE_FOLDER] if extra_headers is None else [SOURCE_FOLDER, extra_headers]

    def paste(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        for folder in folders:
            if (folder / file).exists():
                text = (folder / file).read_text(encoding="utf-8").replace("#pragma once\n", "")
                return _INCLUDE.sub(lambda include: paste(include[1]), text)
        return f'#include "{file}"\n'

    return paste(f"{name}.hip")
