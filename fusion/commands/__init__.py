"""The command line: each module parses, calls the library and prints.

They import the library inside their functions, so that `fuse --help` stays quick.
"""

import difflib
import gc
import importlib
import os
import sys
from typing import Any, NoReturn

import click

from fusion import __version__
from fusion.commands.terminal import escape_what_cannot_be_encoded, print_error, show_warnings
from fusion.errors import FusionError

DEFAULT_COMMAND = "optimize"
COMMANDS = ("optimize", "check", "unfuse", "probe", "run", "exec", "bench", "compile", "doctor")
_HELP_OPTIONS = ("-h", "--help")


def _with_command(args: list[str]) -> list[str]:
    is_implied = args and args[0] not in (*COMMANDS, *_HELP_OPTIONS, "--version")
    return [DEFAULT_COMMAND, *args] if is_implied else args


def _misspelled_command(word: str) -> str | None:
    if word in COMMANDS or not word.isalpha() or os.access(word, os.F_OK):
        return None
    return next(iter(difflib.get_close_matches(word, COMMANDS, n=1)), None)


def _fail(message: str) -> NoReturn:
    print_error(message)
    sys.exit(2)


class FuseGroup(click.Group):
    """Finds `command` in the module of each name. `fuse MODEL` is `fuse optimize MODEL`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as a process. One that rewrites a model needs it to the end, so it collects no garbage."""
        command = _with_command(sys.argv[1:] or ["--help"])[0]
        if args or kwargs or command not in ("optimize", "unfuse", "check", "compile"):
            return super().__call__(*args, **kwargs)
        drops_models = command in ("check", "compile")  # one after another
        gc.set_threshold(200_000 if drops_models else 0)
        try:
            return super().__call__()
        finally:
            gc.freeze()  # Or Python would take the graph apart, object by object, as it exits.

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and (meant := _misspelled_command(args[0])):
            _fail(f"{args[0]!r} is neither a command nor a file; did you mean `fuse {meant}`?")
        return super().parse_args(ctx, _with_command(args))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """The default command's options too, since most people never type its name."""
        parameters = [*self.get_command(ctx, DEFAULT_COMMAND).params, *self.get_params(ctx)]
        records = [each.get_help_record(ctx) for each in parameters if isinstance(each, click.Option)]
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])
        self.format_commands(ctx, formatter)

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage(ctx.command_path, "MODEL [-o OUT.onnx] [OPTIONS]")
        formatter.write_usage(ctx.command_path, "COMMAND [ARGS]...", prefix="       ")

    def invoke(self, ctx: click.Context) -> Any:
        escape_what_cannot_be_encoded()
        try:
            with show_warnings():
                return super().invoke(ctx)
        except click.UsageError as error:
            _fail(error.format_message())
        except FusionError as error:
            _fail(str(error))
        except BrokenPipeError:
            raise  # Click ends quietly.
        except OSError as error:
            _fail(str(error))
        except KeyboardInterrupt:
            # Click would exit 1, which here means that something was found.
            click.echo("fuse: interrupted", err=True)
            sys.exit(130)


@click.group("fuse", cls=FuseGroup, context_settings={"help_option_names": list(_HELP_OPTIONS)})
@click.version_option(__version__, prog_name="fuse")
def main() -> None:
    """Fuse ONNX convolutions only where one real kernel will execute them, and run the result.

    \b
    fuse model.onnx -o fused.onnx --target gfx1102 --verify
    fuse check fused.onnx --target gfx1102
    fuse run fused.onnx --input input=x.npy -o y.npz
    fuse exec -- python app.py
    """
