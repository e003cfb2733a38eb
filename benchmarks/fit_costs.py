"""Times the schedules of seeded random layers on an NVIDIA GPU, and fits `nvidia_costs.py` to them.

    python benchmarks/fit_costs.py sweep times.jsonl      # on the GPU
    python benchmarks/fit_costs.py fit times.jsonl        # anywhere, with SciPy; writes nvidia_costs.csv

Every third layer is kept out of the fit, and the report is of those.
"""

import argparse
import contextlib
import csv
import json
import math
import random
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import seeded_layers
import timing

from fusion.errors import UnsupportedError
from fusion.kernels import nvidia_costs
from fusion.targets import find_target

TYPES = ("float16", "float32", "int8")
COUNTS = {
    "separable": (300, 36, 120),
    "pointwise": (120, 30, 105),
    "windowed": (105, 30, 75),
    "depthwise": (54, 27, 45),
    "product": (54, 0, 60),
    "grouped": (48, 18, 0),
    "extended": (72, 18, 45),
    "pair": (120, 36, 0),
    "picture": (30, 9, 24),
    "stream": (60, 60, 45),
}
"""Of the layers of each sort, in each type."""
MOST_ELEMENTS, MOST_PRODUCTS = 5e7, 1.2e10
SPLITS_TIMED = 2
SLOWEST_TIMED = 3
"""Over the quickest schedule of its layer, by the present estimates."""
CYCLES_PER_MICROSECOND = 1980
PARTS = ("start", "busy", "waits", "memory")
TEMPERATURE = 0.05
"""A schedule that seems this much slower than another is chosen 1/e as often, as far as the fit can tell."""


def layer(sort, dtype, seed):
    generator = random.Random(f"{sort} {dtype} {seed}")
    if sort == "stream":
        name = generator.choice(["elementwise", "pool", "reduce"])
        return timing.Stream(name, dtype, layer("depthwise", dtype, seed).input_shape)
    while True:
        problem = getattr(seeded_layers, sort)(generator, dtype)
        parts = problem.layers.values() if sort in ("separable", "pair") else [problem]
        sizes = [math.prod(shape) for each in parts for shape in (each.input_shape, each.output_shape)]
        products = sum(math.prod((*each.output_shape, *each.weight_shape[1:])) for each in parts)
        if max(sizes) <= MOST_ELEMENTS and products <= MOST_PRODUCTS / (4 if dtype == "float32" else 1):
            return seeded_layers.quantized(generator, problem) if dtype == "int8" else problem


def candidates(problem, target):
    """The likeliest divisions of each variant. A separable block has too many to compile them all."""
    by_kernel = defaultdict(list)
    with contextlib.suppress(UnsupportedError):
        ranked = sorted(timing.schedules(problem, target), key=lambda it: it.cost)
        for each in ranked:
            if each.cost <= SLOWEST_TIMED * ranked[0].cost:
                by_kernel[each.kernel].append(each)
    share = (4 if problem.dtype == "float32" else 2) if problem.kind.endswith("separable") else 1
    kept = (own for kernel, own in by_kernel.items() if zlib.crc32(kernel.label.encode()) % share == 0)
    return [each for own in kept for each in own[:SPLITS_TIMED]]


def sweep(path, types, sorts):
    from fusion.runtime.devices import open_device
    from fusion.runtime.execute.engine import Engine

    engine = Engine(open_device("cuda"))
    keys = [
        (sort, dtype, seed)
        for sort, counts in COUNTS.items()
        for dtype, count in zip(TYPES, counts, strict=True)
        for seed in range(count * (dtype in types and sort in sorts))
    ]
    random.Random(0).shuffle(keys)  # so that a sweep that is cut short still has some of each
    jobs = {key: candidates(layer(*key), engine.device.target) for key in keys}
    engine.load({each.kernel for schedules in jobs.values() for each in schedules})
    print(f"{engine.device.name}: {engine.compiles} kernels compiled")
    with path.open("w") as file:
        for key, schedules in jobs.items():
            engine.trim()
            timer = timing.Timer(engine, layer(*key))
            times = {str(each): round(timer.microseconds(each), 3) for each in schedules}
            print(json.dumps({"layer": key, "microseconds": times}), file=file, flush=True)


def amounts_of(terms):
    parts = {"start": (1, terms.start), **terms.parts}
    return {
        (terms.kernel, part, name): count * it
        for part, (count, own) in parts.items()
        for name, it in own.items()
    }


class Samples:
    """The timed schedules of some layers in one type, as arrays."""

    def __init__(self, rows, target):
        amounts, times, layers = [], [], []
        for index, row in enumerate(rows):
            for each in timing.schedules(layer(*row["layer"]), target) if row["microseconds"] else ():
                if str(each) in row["microseconds"]:
                    amounts.append(amounts_of(nvidia_costs.terms_of(each.work, target)))
                    times.append(row["microseconds"][str(each)])
                    layers.append(index)
        self.names = sorted({name for each in amounts for name in each})
        self.amounts = np.array([[each.get(name, 0) for name in self.names] for each in amounts], np.float64)
        self.parts = np.array([[name[1] == part for name in self.names] for part in PARTS])
        self.cycles, self.layers = np.array(times) * CYCLES_PER_MICROSECOND, np.array(layers)
        self.sorts = np.array([rows[index]["layer"][0] for index in layers])
        self.is_seen = np.array([rows[index]["layer"][2] % 3 > 0 for index in layers])
        best = np.full(len(rows), np.inf)
        np.minimum.at(best, self.layers, self.cycles)
        self.losses = np.log(self.cycles / best[self.layers])

    def estimate(self, weights):
        start, *others = (self.parts * weights) @ self.amounts.T
        norm = np.linalg.norm(others, nvidia_costs.NORM, axis=0)
        return start + norm, np.stack([np.ones_like(start), *(others / norm) ** (nvidia_costs.NORM - 1)])

    def objective(self, logs):
        """The estimates' error, where fast schedules count most, and the time lost to a wrong choice."""
        weights = np.exp(logs)
        cycles, slopes = self.estimate(weights)
        error, care = np.log(cycles / self.cycles), self.is_seen * np.exp(-self.losses)
        least = np.full(self.layers.max() + 1, np.inf)
        np.minimum.at(least, self.layers, cycles)
        odds = (least[self.layers] / cycles) ** (1 / TEMPERATURE)
        odds /= np.bincount(self.layers, odds)[self.layers]
        lost = np.bincount(self.layers, odds * self.losses)[self.layers]
        count = len({*self.layers[self.is_seen]})
        value = 2 * care @ error**2 / care.sum() + (self.is_seen * odds) @ self.losses / count
        by_log = (
            4 * care * error / care.sum() - self.is_seen * odds * (self.losses - lost) / TEMPERATURE / count
        )
        return value, ((slopes * by_log / cycles) @ self.amounts * self.parts).sum(0) * weights

    def fit(self):
        from scipy.optimize import minimize

        shares = self.amounts / self.cycles[:, None]
        is_met = shares.any(0)  # A term that no layer has gets no weight.
        start = np.log(0.12 * (shares > 0).sum(0).clip(1) / np.where(is_met, shares.sum(0), 1))
        bounds = [(each - 12, each + 5) for each in start]
        return (
            np.exp(minimize(self.objective, start, jac=True, bounds=bounds, options={"maxiter": 800}).x)
            * is_met
        )

    def report(self, weights):
        """For each sort of layer that the fit has not seen."""
        cycles, _ = self.estimate(weights)
        for sort in COUNTS:
            unseen = (self.sorts == sort) & ~self.is_seen
            own = (np.flatnonzero(self.layers == each) for each in np.unique(self.layers[unseen]))
            if chosen := [each[cycles[each].argmin()] for each in own]:
                errors = np.abs(cycles[chosen] / self.cycles[chosen] - 1)
                yield sort, len(chosen), np.expm1(self.losses[chosen].mean()), np.median(errors)


def fit(path):
    """The table keeps its rows for the types and kernels that were not timed."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    head, *table = csv.reader(nvidia_costs.TABLE.read_text().splitlines())
    print(
        "| Layers | Type | Unseen | Lost to the best | Error of the estimate, median |\n|---|---|--:|--:|--:|"
    )
    for dtype in (each for each in TYPES if any(row["layer"][1] == each for row in rows)):
        samples = Samples([each for each in rows if each["layer"][1] == dtype], find_target("sm_90"))
        weights = samples.fit()
        table = [each for each in table if each[0] != dtype or each[1] not in {it[0] for it in samples.names}]
        table += [
            [dtype, *name, f"{weight:.4g}"] for name, weight in zip(samples.names, weights, strict=True)
        ]
        for sort, count, lost, error in samples.report(weights):
            print(f"| {sort} | {dtype} | {count} | {lost:.1%} | {error:.0%} |")
    table.sort()
    with nvidia_costs.TABLE.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([head, *table])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=("sweep", "fit"))
    parser.add_argument("times", type=Path)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES, help="to sweep")
    parser.add_argument(
        "--sorts", nargs="+", choices=COUNTS, default=COUNTS, help="to sweep: all that share a kernel"
    )
    arguments = parser.parse_args()
    if arguments.action == "sweep":
        sweep(arguments.times, arguments.types, arguments.sorts)
    else:
        fit(arguments.times)
