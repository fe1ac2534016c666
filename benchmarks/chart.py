"""Draws the headline cases from `kernels.py --json FILE`, with matplotlib, and tabulates them."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLUMNS = ("floor", "device", "torch_device", "api", "torch_api")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    report = json.loads(args.figures.read_text())
    rows = report["main"]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, axes = plt.subplots(figsize=(9, 7), layout="constrained")
    for shift, column, label, colour in [
        (-0.2, "device", "teletensor", "#0072b2"),
        (0.2, "torch_device", f"PyTorch {report['pytorch']}", "#bbbbbb"),
    ]:
        ratios = [row[column] / row["floor"] for row in rows]
        places = [at + shift for at in range(len(rows))]
        bars = axes.barh(places, ratios, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=6)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(rows)), [f"{row['group']} {row['label']}" for row in rows])
    axes.set(xlabel="Device time over the memory floor (less is better)", title=report["hardware"])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    figure.savefig(args.chart, metadata={"Date": None, "Creator": None})

    for row in rows:
        figures = " | ".join(f"{row[column]:.3f}" for column in COLUMNS)
        print(f"| {row['group']} | {row['label']} | {figures} |")


if __name__ == "__main__":
    main()
