"""`fuse MODEL`"""

from pathlib import Path
from typing import Any

import click

from fusion.commands import options, summary
from fusion.commands.defaults import settings_file, with_project_defaults
from fusion.commands.terminal import progress_bars
from fusion.errors import VerificationError
from fusion.support.text import printable


def _list_passes(context: click.Context, _parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        from fusion.api.optimize import list_passes

        formatter = context.make_formatter()
        formatter.write_dl(list(list_passes().items()))
        click.echo(formatter.getvalue(), nl=False)
        context.exit()


@click.command("optimize", short_help="Simplify and fuse a model. The default command.")
@click.argument("model", type=click.Path(path_type=Path, readable=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="OUT.onnx",
    help="Where to save the result; it may be MODEL. Without it, only the summary is printed.",
)
@options.target
@options.runtime
@options.kernels
@options.table
@options.via
@options.input_shapes
@click.option(
    "--fp16",
    is_flag=True,
    help="Compute in float16, but not what overflows on --input. Inputs and outputs keep their types.",
)
@click.option("--verify", is_flag=True, help="Compare with the original on ONNX Runtime before saving.")
@options.inputs
@click.option("--explain", is_flag=True, help="Print each fusion's kernel, and why its chain ends.")
@click.option(
    "--report",
    "report_path",
    type=click.Path(path_type=Path),
    metavar="REPORT.json",
    help="Save every decision as JSON.",
)
@click.option(
    "--external-data/--no-external-data",
    default=None,
    help="Save the weights apart, in OUT.onnx.data.  [default: as MODEL does, or if over 2 GiB]",
)
@click.option("--skip", metavar="PASS", multiple=True, help="Leave out a pass. May be repeated.")
@click.option(
    "--list-passes",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_passes,
    help="List the passes and exit.",
)
@with_project_defaults
def command(
    model: Path,
    output: Path | None,
    inputs: tuple[str, ...],
    explain: bool,
    report_path: Path | None,
    external_data: bool | None,
    **settings: Any,
) -> None:
    """Simplify MODEL and fuse each convolution that one real kernel executes."""
    from fusion.api.optimize import optimize
    from fusion.files import load_model
    from fusion.files.arrays import input_files, read_inputs
    from fusion.files.guard import Guard
    from fusion.files.interop import HandedOver
    from fusion.files.output import write_file

    loaded = load_model(model)
    names = [str(value.name) for value in loaded.graph.inputs if not value.is_initializer()]
    guard = Guard(loaded, also_read=[*input_files(inputs, names), settings["table"], settings_file()])
    if output is not None:
        guard.claim_for_model(output, external_data=external_data)
    if report_path is not None:
        guard.claim(report_path)
    arrays = read_inputs(inputs, names)
    try:
        with progress_bars() as progress:
            result = optimize(HandedOver(loaded), inputs=arrays, progress=progress, **settings)
    except VerificationError as error:
        click.echo(f"fuse: verification failed, nothing was written: {printable(str(error))}", err=True)
        raise click.exceptions.Exit(1) from error
    if output is not None:
        result.save(output, external_data=external_data)
    if report_path is not None:
        write_file(report_path, [result.report.to_json().encode()])
    ending = f"Saved {printable(str(output))}" if output else "Nothing was saved; give -o OUT.onnx"
    details = summary.explain(result.report) if explain else ()
    click.echo("\n".join([*details, *summary.summarize(result.report), "", ending]))
