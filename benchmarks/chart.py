"""Draws what `models.py --json` measured of the convnets. It needs matplotlib.

python benchmarks/chart.py results.json docs/models.svg
"""

import argparse
import itertools
import json
from pathlib import Path

import matplotlib.pyplot as plt

OURS, UNFUSED, PEER = "#c8102e", "#c9c9c9", "#333333"


def draw(axes, model, results):
    rows = range(len(results))
    for name, color, height in (("unfused", UNFUSED, 0.8), ("default", OURS, 0.5)):
        ratios = [each["ours"][name]["device_ms"] / min(each["peer"].values()) for each in results]
        bars = axes.barh(rows, ratios, height, color=color, label="fused" if name == "default" else name)
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", fontsize=8, fontweight="bold")
    axes.axvline(1, color=PEER, linestyle="--", linewidth=1, label="PyTorch's best")
    axes.set_yticks(rows, [f"fp{each['dtype'][-2:]}, batch {each['batch']}" for each in results])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_title(model, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = [each for each in json.loads(arguments.results.read_text()) if "unfused" in each["ours"]]
    models = {model: list(group) for model, group in itertools.groupby(results, lambda each: each["model"])}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fuse", "font.size": 9})
    figure, grid = plt.subplots(
        1, len(models), figsize=(9, 2.9), sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (model, group) in zip(grid[0], models.items(), strict=True):
        draw(axes, model, group)
    device = results[0]["ours"]["default"]["device"]
    figure.suptitle(f"Our time over PyTorch's best, on an {device}. Shorter is faster.", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
