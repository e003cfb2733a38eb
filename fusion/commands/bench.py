"""`fuse bench`"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fusion.commands import options
from fusion.commands.run import read_feed
from fusion.commands.terminal import progress_bars
from fusion.support.text import printable

if TYPE_CHECKING:
    from fusion.tools.benchmark import Benchmark
    from fusion.tools.profile import StepTime

FORMAT_VERSION = 1


@click.command("bench")
@click.argument("model", type=click.Path(path_type=Path, readable=False))
@options.device
@options.session_kernels
@options.cpu_fallback
@options.inputs
@options.input_shapes
@click.option("--tune", is_flag=True, help="Time each convolution's candidates first, and keep the fastest.")
@click.option(
    "--repeats", type=click.IntRange(1), help="Runs to take the median of.  [default: 100; 1 if emulated]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    model: Path,
    inputs: tuple[str, ...],
    input_shapes: dict[str, tuple[int, ...]],
    repeats: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time MODEL, and each of its launches beside the least that it could take."""
    from fusion.files import load_model
    from fusion.passes.inputs import fix_input_shapes
    from fusion.runtime.session import InferenceSession
    from fusion.tools.benchmark import benchmark

    loaded = load_model(model)
    fix_input_shapes(loaded, input_shapes)
    feed = read_feed(loaded.graph, inputs)
    is_emulated = settings["device"].strip().lower().startswith("emulator")
    with (
        progress_bars() as progress,
        InferenceSession(loaded, progress=progress, **settings) as session,
    ):
        result = benchmark(session, feed, repeats or (1 if is_emulated else 100), by_step=True)
    if as_json:
        click.echo(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(result)}, indent=2))
        return
    if result.steps:
        _print_steps(result.steps)
    _print_totals(result)
    if is_emulated:
        click.echo("These are the emulator's times. They say nothing of a GPU.")


def _print_steps(steps: tuple[StepTime, ...]) -> None:
    click.echo(f"{'µs':>9} {'floor':>9} {'gap':>9}  {'limit':10}  node: kernel (widest gap first)")
    for step in sorted(steps, key=lambda step: step.floor_ms - step.ms):
        times = " ".join(f"{1000 * ms:9.1f}" for ms in (step.ms, step.floor_ms, step.ms - step.floor_ms))
        click.echo(printable(f"{times}  {step.limit:10}  {step.node}: {step.kernel}"))
    total, floor = sum(step.ms for step in steps), sum(step.floor_ms for step in steps)
    click.echo(
        f"{1000 * total:9.1f} {1000 * floor:9.1f} {1000 * (total - floor):9.1f}  in all, each timed alone\n"
    )


def _print_totals(result: Benchmark) -> None:
    inputs = "".join(f", {name} {list(shape)}" for name, shape in result.input_shapes.items())
    click.echo(printable(f"{result.device}{inputs}, {result.launches} launches, median of {result.repeats}:"))
    if result.device_ms is not None:
        click.echo(f"{result.device_ms:9.3f} ms  with the inputs on the device")
    click.echo(f"{result.numpy_ms:9.3f} ms  from NumPy to NumPy")
    if result.device_ms is None:
        click.echo("The model is not one piece on the device, so its launches are not timed.")
