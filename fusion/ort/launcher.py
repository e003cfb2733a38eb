"""Both ends of `fuse exec`: the environment that it gives its command, and what a Python does with that."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from fusion.ort import log, prefer
from fusion.runtime.options import Options

_VARIABLE = "FUSE_EXEC"
_STARTUP = str(Path(__file__).with_name("startup"))


def environment_for(options: Options, inherited: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (_STARTUP, inherited.get("PYTHONPATH"))))
    return {**inherited, "PYTHONPATH": path, _VARIABLE: json.dumps(vars(options))}


def prefer_as_launched() -> None:
    log.logger.propagate = False  # The program's own handlers may write to its output.
    prefer(**json.loads(os.environ.get(_VARIABLE, "{}")))
