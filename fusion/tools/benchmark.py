"""Times a session: on the device alone, from NumPy to NumPy, and launch by launch."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusion.runtime.session import InferenceSession, loaded_plan
from fusion.tools.profile import Ceilings, StepTime, profile


@dataclass(frozen=True)
class Benchmark:
    """Times are medians, in milliseconds."""

    device: str
    input_shapes: dict[str, tuple[int, ...]]
    repeats: int
    launches: int
    cpu_nodes: list[str]
    numpy_ms: float
    """A call of `run`, with the copies to the device and back."""
    device_ms: float | None = None
    """A replay with the inputs on the device. None if the model does not run there in one piece."""
    steps: tuple[StepTime, ...] = ()


def benchmark(
    session: InferenceSession, feed: Mapping[str, Any], repeats: int, *, by_step: bool
) -> Benchmark:
    def run_ms() -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return (time.perf_counter() - start) * 1000

    session.run(None, feed)  # plans this shape
    numpy_ms = _median(run_ms, repeats)
    stats, shapes = session.stats, {name: np.shape(each) for name, each in feed.items()}
    result = Benchmark(stats.device, shapes, repeats, stats.launches, stats.cpu_nodes, numpy_ms)
    if (loaded := loaded_plan(session, feed)) is None:
        return result
    engine, plan = loaded
    device_ms = _median(lambda: engine.device.time(plan.replay), repeats)
    steps = profile(engine, plan.trace, Ceilings(engine)) if by_step else ()
    return replace(result, device_ms=device_ms, steps=tuple(steps))


def _median(measure: Callable[[], float], repeats: int) -> float:
    """After a warm-up of a tenth as many."""
    return statistics.median([measure() for _ in range(repeats + repeats // 10)][-repeats:])
