"""Starting the worker, here or under a command prefix, and reading its replies."""

import contextlib
import json
import os
import selectors
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fusion.errors import DeviceError, UsageError
from fusion.miopen.portable.question import MARK

_PORTABLE = Path(__file__).with_name("portable")
_IMPORTS = "from math import inf, nan\nfrom fusion.miopen.portable.worker import serve"
_GRACE_SECONDS = 30
"""The worker enforces the time limit itself. This much later, it is the worker that hangs."""


def bundle(main: str) -> bytes:
    """A whole program for `python3 -`: the portable package, then the statements `main`."""
    sources = {path.stem: path.read_text(encoding="utf-8") for path in _PORTABLE.glob("*.py")}
    return f"{sources.pop('bootstrap')}\ninstall({sources!a})\n{main}\n".encode()


def call_worker(request: dict[str, Any], via: str | None) -> Iterator[dict[str, Any]]:
    """Each reply as it comes. Raises `DeviceError` unless the worker gets to its end."""
    command = _command(via)
    with tempfile.TemporaryFile() as program, tempfile.TemporaryFile() as errors:
        program.write(bundle(f"{_IMPORTS}\nserve({request!a})"))
        program.seek(0)
        try:
            process = subprocess.Popen(command, stdin=program, stdout=subprocess.PIPE, stderr=errors)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
        assert process.stdout is not None
        with _ending(process):
            for line in _lines(process.stdout, request["seconds"] + _GRACE_SECONDS):
                if message := _parse(line):
                    if "finished" in message:
                        return
                    yield message
        errors.seek(0)
        complaint = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    if not complaint and process.returncode == 0:
        complaint = "it must pass standard input on to python3, as `docker run -i` does"
    cause = complaint or f"it ended with status {process.returncode}"
    raise DeviceError(f"the probe did not finish under `{shlex.join(command)}`: {cause}")


def _command(via: str | None) -> list[str]:
    """No argument needs quoting, so a prefix that goes through a shell, such as ssh, works too."""
    if via is None:
        return [sys.executable, "-"]
    try:
        return [*map(os.path.expanduser, shlex.split(via)), "python3", "-"]
    except ValueError as error:
        raise UsageError(f"cannot read --via {via!r}: {error}") from error


@contextlib.contextmanager
def _ending(process: subprocess.Popen[bytes]) -> Iterator[None]:
    with process:
        try:
            yield
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            process.terminate()  # On which the worker ends its children and removes its folder.
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()


def _lines(stream: IO[bytes], patience: float) -> Iterator[bytes]:
    rest = b""
    with selectors.DefaultSelector() as selector:
        selector.register(stream, selectors.EVENT_READ)
        while selector.select(patience):
            if not (chunk := os.read(stream.fileno(), 2**16)):
                return
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines
    raise DeviceError(
        f"the probe said nothing for {patience:g} s and was stopped; if it runs in an image, pull that first"
    )


def _parse(line: bytes) -> dict[str, Any] | None:
    if not line.startswith(MARK.encode()):
        return None
    try:
        return dict(json.loads(line[len(MARK) :]))
    except (TypeError, ValueError) as error:
        raise DeviceError("the probe's replies are mixed with other output") from error
