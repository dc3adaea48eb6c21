"""Compare runs: the keys that differ, their held-out figures, and whether one is really better.

It reads only what the runs wrote, and loads no model. Each is compared with the first.
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from plainloop.common import Record, sign_of
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, say, told_as
from plainloop.plumbing.report import logged_samples
from plainloop.plumbing.verdict import FEWEST_PROMPTS, Score, compare

WIDEST_CELL = 48
GIVEN_REPLIES = ("completion", "chosen", "rejected")


@dataclass
class Evaluation:
    metrics: Record
    samples: list[Record]
    score: Score | None  # the one that it is judged by. A stored run may not say

    def rows(self, has_given_replies: bool) -> list[str]:
        """What was scored, in an order that does not depend on the file's."""
        fields = ["prompt", *GIVEN_REPLIES] if has_given_replies else ["prompt"]
        return sorted({json.dumps([one.get(field) for field in fields]) for one in self.samples})


def read_config(folder: Path) -> Record:
    """A folder in which a model was only evaluated has its keys in run.json alone."""
    if not (folder / "run.json").exists():
        raise UserError(f"{folder} is no run folder: it has no run.json")
    if not (folder / "config.yaml").exists():
        return read_json(folder / "run.json").get("keys", {})
    with told_as(f"cannot read {folder / 'config.yaml'}"):
        return dict(yaml.safe_load((folder / "config.yaml").read_bytes()))


def score_in(entries: Record) -> Score | None:
    return Score(**entries["score"]) if "score" in entries else None


def at_the_end(folder: Path) -> Evaluation | None:
    """The last evaluation of training."""
    report = read_json(folder / "report.json", optional=True)
    if not report.get("after"):
        return None
    with told_as(f"cannot read {folder / 'samples.jsonl'}"):
        tested = logged_samples(folder, report["step"], "test")
        samples = tested or logged_samples(folder, report["step"], "eval")
    return Evaluation(report["after"], samples, score_in(report))


def by_mode_eval(folder: Path) -> Evaluation | None:
    entries = read_json(folder / "eval.json", optional=True)
    if not entries:
        return None
    with told_as(f"cannot read {folder / 'eval_samples.jsonl'}"):
        samples = list(map(json.loads, (folder / "eval_samples.jsonl").read_bytes().splitlines()))
    return Evaluation(entries, samples, score_in(entries))


def table(title: str, columns: dict[str, Record]) -> None:
    """A line for each name that any column has."""
    lines = [[title, *columns]]
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        lines.append([f"  {name}", *(as_cell(column.get(name, "")) for column in columns.values())])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def as_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\n", "\\n")
    return (
        text if len(text) <= WIDEST_CELL else "..." + text[-WIDEST_CELL:]
    )  # a path's end says most


def difference(first: Evaluation, other: Evaluation) -> str:
    """How `other` differs from `first`, as the end of a sentence."""
    score = first.score
    if score is None or other.score is None:
        return "no interval, since an earlier release scored one of them. Run mode=eval on both"
    if score != other.score:
        return "they are not scored in the same way, so their figures cannot be compared"
    has_given_replies = not score.is_of_samples
    change = compare(score, first.samples, other.samples)
    if change is None or first.rows(has_given_replies) != other.rows(has_given_replies):
        return "their held-out rows differ. To compare them, give both the same eval_data"

    gap = change.after - change.before
    figure = f"{score.metric} {gap:+.3f} on the same {change.prompts} prompts"
    if change.prompts < FEWEST_PROMPTS or not math.isfinite(change.noise):
        return f"{figure}, which are too few to tell that from noise"
    interval = f"95% interval {gap - change.noise:+.3f} to {gap + change.noise:+.3f}"
    direction = "better" if sign_of(score.metric) * gap > 0 else "worse"
    outcome = f"{direction}, beyond noise" if change.is_beyond_noise else "within noise"
    return f"{figure} (±{change.noise:.3f}, {interval}): {outcome}"


def compare_runs(folders: list[Path]) -> None:
    configs = {str(folder): read_config(folder) for folder in folders}
    names = dict.fromkeys(key for config in configs.values() for key in config if key != "out_dir")
    differing = [
        key for key in names if len({repr(config.get(key)) for config in configs.values()}) > 1
    ]
    if differing:
        shown = {
            run: {key: keys.get(key, "") for key in differing} for run, keys in configs.items()
        }
        table("keys that differ", shown)
    else:
        say("no keys differ")

    kinds = {"held out, at the end of training": at_the_end, "held out, by mode=eval": by_mode_eval}
    is_anything_scored = False
    for title, read in kinds.items():
        found = {str(folder): evaluation for folder in folders if (evaluation := read(folder))}
        if not found:
            continue
        is_anything_scored = True
        say("")
        table(title, {run: figures_of(evaluation) for run, evaluation in found.items()})
        first, *others = found
        for run in others:
            say(f"{run} against {first}: {difference(found[first], found[run])}")
    if not is_anything_scored:
        say("nothing held out has been scored in these runs. Run mode=eval on each")


def figures_of(evaluation: Evaluation) -> Record:
    return {name: value for name, value in evaluation.metrics.items() if name != "score"}


def main() -> None:
    parser = argparse.ArgumentParser("plainloop compare", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    try:
        compare_runs(parser.parse_args().runs)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
