"""What the provider says. People's first doubt is whether the GPU is in use, so each session has a line."""

import logging
import sys

from fusion.runtime.options import PROVIDER
from fusion.support.text import printable

UNNAMED = "a model in memory"

logger = logging.getLogger("fusion.ort")


class _StandardError(logging.Handler):
    """Like `logging.lastResort`, it is silent once the program has a handler of its own for the line."""

    def emit(self, record: logging.LogRecord) -> None:
        is_heard = logger.propagate and logging.getLogger("fusion").hasHandlers()
        if not is_heard and logger.handlers == [self]:
            level = "warning: " if record.levelno >= logging.WARNING else ""
            print(f"fuse: {level}{record.getMessage()}", file=sys.stderr, flush=True)


_standard_error = _StandardError()


def show() -> None:
    """Every line, unless the program has chosen a level."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.addHandler(_standard_error)


def tell(title: str, line: str, *, is_warning: bool) -> None:
    if not logger.propagate:  # Then it is no part of the program, whose `dictConfig` disables all loggers.
        logger.disabled = False
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", printable(f"{title} {line}"))


def passed_over(title: str, cause: str) -> None:
    tell(title, f"runs without our kernels: {cause}", is_warning=True)


def not_listed(cause: Exception) -> None:
    tell(PROVIDER, f"is not available: {cause}", is_warning=True)
