"""Printing that is safe for text from a model."""

import contextlib
import functools
import io
import logging
import sys
from collections.abc import Iterator

import click

from fusion.support.progress import Progress
from fusion.support.text import printable


def print_error(message: str) -> None:
    click.echo(f"fuse: error: {printable(message)}", err=True)


def escape_what_cannot_be_encoded() -> None:
    """A name may be in a script that the output's encoding lacks. Standard error does this by default."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"fuse: warning: {printable(record.getMessage())}", err=True)


@contextlib.contextmanager
def show_warnings() -> Iterator[None]:
    """Print what the library logs as a warning."""
    logger, handler = logging.getLogger("fusion"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar per task on a terminal, and one line per task elsewhere; both on standard error."""
    if not sys.stderr.isatty():
        announce = functools.cache(lambda task: click.echo(f"{task}...", err=True))
        yield lambda task, _done, _total: announce(task)
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as display:
        bar = functools.cache(display.add_task)
        yield lambda task, done, total: display.update(bar(task), completed=done, total=total)
