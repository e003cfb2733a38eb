"""`fuse exec`"""

import os
import signal
import sys

import click

from fusion.commands import options
from fusion.commands.terminal import print_error

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
"""As in a shell."""


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@options.device
@options.session_fp16
def command(words: tuple[str, ...], device: str, fp16: bool) -> None:
    """Run an unchanged ONNX Runtime program on our kernels.

    It reaches every Python that COMMAND starts. Each session logs a line on standard error.
    """
    from fusion.ort.launcher import environment_for
    from fusion.runtime.options import Options

    environment = environment_for(Options(device, fp16), os.environ)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command takes this process's place, and so has its signals and gives its status.
        os.execvpe(words[0], words, environment)
    except (OSError, ValueError) as error:
        print_error(f"cannot run {words[0]!r}: {getattr(error, 'strerror', 'it is empty')}")
        sys.exit(_NOT_EXECUTABLE if isinstance(error, PermissionError) else _NOT_FOUND)
