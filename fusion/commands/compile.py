"""`fuse compile`"""

import contextlib
import logging
from pathlib import Path
from typing import cast

import click

from fusion.commands import options
from fusion.commands.terminal import progress_bars
from fusion.errors import DeviceError, UsageError
from fusion.support.text import printable

_logger = logging.getLogger(__name__)


@click.command("compile")
@click.argument(
    "models", metavar="MODEL...", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False)
)
@options.targets
@options.session_fp16
@click.option(
    "--dump",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Also save each kernel's source and code object; in a folder per chip, if there are several.",
)
def command(models: tuple[Path, ...], targets: tuple[str, ...], fp16: bool, dump: Path | None) -> None:
    """Compile the kernels of each MODEL into the cache. Needs no GPU.

    With ONNX Runtime installed, also those of the graphs that `fuse exec` will see.
    """
    from fusion.files import load_model
    from fusion.files.guard import Guard
    from fusion.ort.rehearsal import rehearse
    from fusion.runtime.compilers import code_cache
    from fusion.runtime.devices import crew, present_target
    from fusion.runtime.devices.protocol import Device
    from fusion.runtime.disk_cache import DiskCache
    from fusion.runtime.options import Options
    from fusion.targets import find_target
    from fusion.tools.precompile import Collector, prepare_dump

    chips = {chip.name: chip for chip in [*map(find_target, targets)] or [present_target()]}
    loaded = [load_model(path) for path in models]
    folders = {name: dump / name if len(chips) > 1 else dump for name in chips} if dump else {}
    prepare_dump(folders.values(), Guard(*loaded))
    cache = DiskCache(code_cache.FOLDER)
    advice = f"cannot write to the cache in {cache.folder}; set FUSE_CACHE_DIR to another folder"
    for name, chip in chips.items():
        if chip.is_generic:
            _logger.warning("no session reads code for %s; to fill its cache, name the chip itself", name)
        collector = Collector(chip)
        with progress_bars() as progress:
            compiles = sum(collector.add(model, progress, fp16=fp16).compiles for model in loaded)
            for path, model in zip(models, loaded, strict=True):
                compiles += rehearse(path, model, Options(cast(Device, collector), fp16, "hip"))
        if folders:
            collector.dump(folders[name])
        if not all(code_cache.is_cached(collector.compiler, kernel) for kernel in collector.code_objects):
            raise UsageError(advice)
        total = len(collector.code_objects)
        click.echo(f"{name}: {total} kernels, {compiles} compiled and {total - compiles} found in the cache")
    with contextlib.suppress(DeviceError):  # Sessions can do without.
        crew.built()
    click.echo(f"The cache is {printable(str(cache.folder.parent))}")
