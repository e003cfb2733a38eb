"""Options that several commands share, as decorators. Each docstring names the argument it gives."""

import functools
import re
from pathlib import Path

import click

from fusion.errors import UsageError


def parse_input_shapes(texts: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """`NAME=1,3,224,224`, also with `x` between the sizes or brackets around them."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = re.split(r"\s*[,x]\s*", sizes.strip("[]() ").removesuffix(","))
        if not name or not all(re.fullmatch(r"0*[1-9][0-9]{0,9}", part) for part in parts):
            raise UsageError(f"--input-shape expects positive sizes such as NAME=1,3,224,224, not {text!r}")
        if name in shapes:
            raise UsageError(f"--input-shape gives {name!r} twice")
        shapes[name] = tuple(map(int, parts))
    return shapes


_TARGET_HELP = 'The chip: a name such as gfx1102 or "RX 7600".'

target = click.option("--target", metavar="CHIP", help=f"{_TARGET_HELP}  [default: the GPU present]")
"""`target: str | None`"""

targets = click.option(
    "--target", "targets", metavar="CHIP", multiple=True, help=f"{_TARGET_HELP} May be repeated."
)
"""`targets: tuple[str, ...]`"""

runtime = click.option(
    "--runtime",
    type=click.Choice(["fusion", "ort-rocm", "migraphx"], case_sensitive=False),
    default="fusion",
    show_default=True,
    help="Who will execute the file.",
)
"""`runtime: str`"""

_kernels = functools.partial(
    click.option,
    "--kernels",
    type=click.Choice(["all", "miopen", "hip"], case_sensitive=False),
    default="all",
    show_default=True,
)

kernels = _kernels(help="Whose kernels count: MIOpen's, ours (hip) or both.")
"""`kernels: str`"""

table = click.option(
    "--table",
    type=click.Path(path_type=Path),
    metavar="TABLE.json",
    help="Take MIOpen's answers from a file that `fuse probe` wrote.",
)
"""`table: Path | None`"""

tables = click.option(
    "--table",
    "tables",
    type=click.Path(path_type=Path),
    metavar="TABLE.json",
    multiple=True,
    help="Take MIOpen's answers from a file that `fuse probe` wrote. One for each target, in the same order.",
)
"""`tables: tuple[Path, ...]`"""

via = click.option(
    "--via", metavar="COMMAND", help='Probe the MIOpen under a prefix such as "docker run --rm -i IMAGE".'
)
"""`via: str | None`"""

input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    metavar="NAME=1,3,224,224",
    multiple=True,
    callback=lambda _context, _parameter, texts: parse_input_shapes(texts),
    help="Fix the size of an input. May be repeated.",
)
"""`input_shapes: dict[str, tuple[int, ...]]`"""

inputs = click.option(
    "--input",
    "inputs",
    metavar="NAME=x.npy",
    multiple=True,
    help="An input's values, or an .npz file of several. May be repeated.",
)
"""`inputs: tuple[str, ...]`, for `fusion.files.arrays.read_inputs`"""

device = click.option(
    "--device",
    metavar="DEVICE",
    default="auto",
    show_default=True,
    help="hip[:N], cuda[:N] or emulator[:CHIP]; auto is the first GPU.",
)
"""`device: str`"""

session_kernels = _kernels(
    help="Who runs the convolutions: MIOpen, our kernels (hip), or ours unless tuning found MIOpen faster.",
)
"""`kernels: str`"""

cpu_fallback = click.option(
    "--cpu-fallback/--no-cpu-fallback",
    default=True,
    show_default=True,
    help="Whether nodes that have no kernel may run on ONNX Runtime's CPU provider.",
)
"""`cpu_fallback: bool`"""

session_fp16 = click.option(
    "--fp16",
    is_flag=True,
    help="Convert each model to float16 as a session loads it.",
)
"""`fp16: bool`"""
