"""`fuse unfuse MODEL -o OUT`"""

from pathlib import Path

import click

from fusion.support.text import counted, printable


@click.command("unfuse")
@click.argument("model", type=click.Path(path_type=Path, readable=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    metavar="OUT.onnx",
    help="Where to save the result; it may be MODEL.",
)
def command(model: Path, output: Path) -> None:
    """Turn fused nodes, ours and ONNX Runtime's, back into standard operators."""
    from fusion.files import load_model, save_model
    from fusion.files.guard import Guard
    from fusion.passes.unfuse.rewrite import unfuse

    loaded = load_model(model)
    Guard(loaded).claim_for_model(output, external_data=None)
    undone = unfuse(loaded)
    save_model(loaded, output)
    click.echo(f"Unfused {counted(undone.total(), 'node')}")
    for op_type, count in undone.most_common():
        click.echo(f"  {count:4,}  {printable(op_type)}")
    click.echo(f"Saved {printable(str(output))}")
