"""Plot the metrics of run folders. Thin lines are training, and dots are held-out."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from plainloop.models.messages import UserError, require, told_as


def pyplot() -> Any:
    require("matplotlib", "plot", "plotting").use("Agg")
    return require("matplotlib.pyplot", "plot")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    if not path.is_file():
        raise UserError(f"{folder} has no metrics.jsonl")
    *whole_lines, _ = path.read_text().split("\n")  # a live run's last line may be half written
    try:
        return [json.loads(line) for line in whole_lines]
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON: {error}") from None


def curve(metrics: list[dict[str, Any]], key: str, split: str) -> tuple[list[int], list[float]]:
    lines = [line for line in metrics if line["split"] == split and line.get(key) is not None]
    return [line["step"] for line in lines], [line[key] for line in lines]


def draw(folders: list[Path], keys: list[str]) -> Any:
    """A panel for each key. With no keys, one for all that were logged."""
    runs = {folder: read_metrics(folder) for folder in folders}
    every_line = [line for lines in runs.values() for line in lines]
    logged = list(dict.fromkeys(key for line in every_line for key in line))
    logged = [key for key in logged if key not in ("step", "split")]
    if missing := [key for key in keys if key not in logged]:
        raise UserError(f"no run logged {missing[0]}; the keys are {', '.join(logged)}")
    keys = keys or [key for key in logged if not key.endswith(("_seconds", "_se"))] or ["loss"]

    columns = min(len(keys), 4)
    rows = math.ceil(len(keys) / columns)
    figure = pyplot().figure(
        figsize=(4 * columns, 3 * rows + 0.25 * len(runs)), layout="constrained"
    )
    for place, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, columns, place, title=key, xlabel="step")
        for n, (folder, metrics) in enumerate(runs.items()):
            axes.plot(*curve(metrics, key, "train"), color=f"C{n}", linewidth=0.7, alpha=0.6)
            axes.plot(*curve(metrics, key, "eval"), "o-", color=f"C{n}", label=folder.name)
    # Below the panels, a run on each line, so that long names hide nothing.
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower left", fontsize="small"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("plainloop plot", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--keys", nargs="*", default=[])
    parser.add_argument("--out", default="runs/plot.png")
    args = parser.parse_args()
    try:
        Path(args.out).parent.mkdir(parents=True, exist_ok=True)
        figure = draw(args.runs, args.keys)
        with told_as(f"cannot write {args.out}"):
            figure.savefig(args.out, dpi=100, bbox_inches="tight")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
