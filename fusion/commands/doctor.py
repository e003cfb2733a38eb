"""`fuse doctor`: what is installed, and whether the kernels are right on this GPU."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from typing import TYPE_CHECKING

import click

from fusion.commands import options
from fusion.commands.terminal import progress_bars
from fusion.errors import DeviceError
from fusion.support.text import printable

if TYPE_CHECKING:
    from fusion.runtime.devices.protocol import Device
    from fusion.targets import Target


@click.command("doctor")
@click.option("--self-test", is_flag=True, help="Run every kernel path against NumPy, on --device.")
@options.device
def command(self_test: bool, device: str) -> None:
    """Show the GPUs and the ROCm libraries found, and what to install.

    With --self-test, the output is a report to send us. It exits with 1 if a kernel of ours is wrong.
    """
    from fusion.runtime.devices import open_device
    from fusion.runtime.miopen import HasStream
    from fusion.tools.diagnosis import diagnose

    for finding in diagnose():
        click.echo(printable(f"{finding.subject:14}{finding.found}"))
        if finding.advice:
            click.echo(printable(f"{'':14}-> {finding.advice}"))
    if not self_test:
        return
    with contextlib.closing(open_device(device)) as opened:
        passed = _test_our_kernels(opened)
        if isinstance(opened, HasStream) and opened.target.is_amd:
            _test_miopen(opened.target)
    sys.exit(0 if passed else 1)


def _test_our_kernels(device: Device) -> bool:
    from fusion.runtime.execute.engine import Engine
    from fusion.tools import selftest

    click.echo(printable(f"\nOur kernels against float64 NumPy, on {device.name} ({device.target.name})"))
    outcomes = []
    with progress_bars() as progress, contextlib.closing(Engine(device, progress)) as engine:
        for outcome in selftest.run_all(engine):  # Printed one by one, in case the next hangs the GPU.
            verdict = f"{'ok' if outcome.passed else 'FAILED':6} {outcome.error:7.1e}"
            fault = f": {outcome.fault}" if outcome.fault else ""
            click.echo(printable(f"  {verdict}  {outcome.case}{fault}"))
            outcomes.append(outcome.passed)
    click.echo(f"{sum(outcomes)} of {len(outcomes)} cases passed.")
    return all(outcomes)


def _test_miopen(target: Target) -> None:
    """For the report only: a wrong kernel of MIOpen's is one that the probe keeps from being used."""
    from fusion.miopen.grid import grid
    from fusion.miopen.portable.question import Outcome
    from fusion.miopen.probe import Probe
    from fusion.miopen.verdicts import MiopenVerdicts
    from fusion.runtime_rules import RUNTIMES

    try:
        with progress_bars() as progress:
            probe = Probe(target, progress=progress, refresh=True)
            MiopenVerdicts(probe, RUNTIMES["fusion"]).prepare(grid())
    except DeviceError as error:
        click.echo(printable(f"\nMIOpen was not tested: {error}"))
        return
    click.echo(f"\n{probe.describe()}, on common layers")
    rows = probe.answers().rows
    for key, row in sorted(rows.items()):
        if row.outcome is not Outcome.NO_SOLVER:
            click.echo(printable(f"  {row.outcome.value:12}  {key}: {row.solver} {row.message}".rstrip()))
    counts = Counter(row.outcome.value for row in rows.values())
    click.echo(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) + ".")
