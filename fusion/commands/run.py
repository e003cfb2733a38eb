"""`fuse run`"""

import logging
from pathlib import Path
from typing import Any

import click

from fusion.commands import options
from fusion.commands.terminal import progress_bars
from fusion.errors import UsageError
from fusion.support.text import printable

_log = logging.getLogger(__name__)


@click.command("run")
@click.argument("model", type=click.Path(path_type=Path, readable=False))
@options.inputs
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="OUT.npz",
    help="Where to save the outputs, by name. A model's only output may go to an .npy file.",
)
@options.device
@options.session_kernels
@options.cpu_fallback
def command(model: Path, inputs: tuple[str, ...], output: Path | None, **settings: Any) -> None:
    """Run MODEL once. An input that is not given gets seeded random values."""
    from fusion.files import load_model
    from fusion.files.arrays import input_files, write_arrays
    from fusion.files.guard import Guard
    from fusion.runtime.session import InferenceSession

    loaded = load_model(model)
    names = [str(value.name) for value in loaded.graph.outputs]
    if output is not None:
        arrays = input_files(inputs, [str(value.name) for value in loaded.graph.inputs])
        Guard(loaded, also_read=arrays).claim(output)
        if output.suffix == ".npy" and len(names) != 1:
            raise UsageError(f"cannot write {output}: the model's {len(names)} outputs need an .npz file")
    feed = read_feed(loaded.graph, inputs)
    with (
        progress_bars() as progress,
        InferenceSession(loaded, progress=progress, **settings) as session,
    ):
        results = dict(zip(names, session.run(None, feed), strict=True))
    if output is not None:
        write_arrays(output, results)
    for name, result in results.items():
        click.echo(f"{printable(name)}: {_describe(result)}")
    stats = session.stats
    click.echo(f"\n{stats.launches} launches on {stats.device}; {len(stats.cpu_nodes)} nodes on the CPU")
    click.echo(f"Saved {printable(str(output))}" if output else "Nothing was saved; give -o OUT.npz")


def read_feed(graph: Any, arguments: tuple[str, ...]) -> dict[str, Any]:
    from fusion.files.arrays import read_inputs
    from fusion.verify.inputs import candidates

    required = [str(value.name) for value in graph.inputs if not value.is_initializer()]
    optional = [str(value.name) for value in graph.inputs if value.is_initializer()]
    if len(required) == 1:  # a bare file is for the input that has no default
        arguments = tuple(f"{required[0]}={each}" if _is_bare_array(each) else each for each in arguments)
    given = read_inputs(arguments, required + optional)
    feed = next(candidates(graph, given))
    for name in required:
        if name not in given:
            _log.warning("input %r is not given: using random values of shape %s", name, feed[name].shape)
    return feed


def _is_bare_array(argument: str) -> bool:
    return argument.endswith(".npy") and "=" not in argument


def _describe(result: Any) -> str:
    if not hasattr(result, "dtype"):
        return type(result).__name__
    text = f"{result.dtype} {list(result.shape)}"
    if result.size and result.dtype.kind in "fiu":
        text += f", from {result.min():.6g} to {result.max():.6g}"
    return text
