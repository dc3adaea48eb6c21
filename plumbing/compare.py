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

from plainloop.common import Record, sign_of
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, say, told_as
from plainloop.plumbing import results
from plainloop.plumbing.report import logged_samples
from plainloop.plumbing.verdict import FEWEST_PROMPTS, Score, compare

WIDEST_CELL = 48
GIVEN_REPLIES = ("completion", "chosen", "rejected")
UNCOMPARED_KEYS = ("out_dir", "mode")
NO_FIGURES = ("score", "keys", "trained_on", "run_step")  # among the entries of eval.json


@dataclass
class Evaluation:
    metrics: Record
    samples: list[Record]
    score: Score | None  # the one that it is judged by. A stored run may not say
    trained_on: str  # if some of its prompts were, a sentence that says so
    run_step: int  # how far the run had got. 0 if the weights were not the run's own

    def rows(self, has_given_replies: bool) -> list[str]:
        """What was scored, in an order that does not depend on the file's."""
        fields = ["prompt", *GIVEN_REPLIES] if has_given_replies else ["prompt"]
        return sorted({json.dumps([one.get(field) for field in fields]) for one in self.samples})


def read_config(folder: Path) -> Record:
    """A folder in which nothing was trained has no config.yaml."""
    if not (folder / "run.json").exists():
        raise UserError(f"{folder} is no run folder: it has no run.json")
    recorded = read_json(folder / "run.json").get("keys", {})
    return results.config_of(folder) or evaluated_keys(folder) or recorded


def evaluated_keys(folder: Path) -> Record:
    """Those of its latest mode=eval."""
    return read_json(folder / "eval.json", optional=True).get("keys", {})


def evaluation_of(
    entries: Record, metrics: Record, samples: list[Record], run_step: int
) -> Evaluation:
    """`entries` are those of report.json or eval.json."""
    score = Score(**entries["score"]) if "score" in entries else None
    return Evaluation(metrics, samples, score, entries.get("trained_on", ""), run_step)


def at_the_end(folder: Path) -> Evaluation | None:
    """The last evaluation of training."""
    report = read_json(folder / "report.json", optional=True)
    if not report.get("after"):
        return None
    with told_as(f"cannot read {folder / 'samples.jsonl'}"):
        tested = logged_samples(folder, report["step"], "test")
        samples = tested or logged_samples(folder, report["step"], "eval")
    return evaluation_of(report, report["after"], samples, report["step"])


def by_mode_eval(folder: Path) -> Evaluation | None:
    entries = read_json(folder / "eval.json", optional=True)
    if not entries:
        return None
    with told_as(f"cannot read {folder / 'eval_samples.jsonl'}"):
        samples = list(map(json.loads, (folder / "eval_samples.jsonl").read_bytes().splitlines()))
    figures = {name: value for name, value in entries.items() if name not in NO_FIGURES}
    return evaluation_of(entries, figures, samples, entries.get("run_step", 0))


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
    if len(text) > WIDEST_CELL:
        return "..." + text[-WIDEST_CELL:]  # a path's end says most
    return text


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
    if first.trained_on or other.trained_on:
        return f"{figure}. Trained prompts do not show which is better: name others in eval_data"
    if change.prompts < FEWEST_PROMPTS or not math.isfinite(change.noise):
        return f"{figure}, which are too few to tell that from noise"
    interval = f"95% interval {gap - change.noise:+.3f} to {gap + change.noise:+.3f}"
    direction = "better" if sign_of(score.metric) * gap > 0 else "worse"
    outcome = f"{direction}, beyond noise" if change.is_beyond_noise else "within noise"
    return f"{figure} (±{change.noise:.3f}, {interval}): {outcome}"


def differing(configs: dict[str, Record]) -> list[str]:
    """The keys whose value is not the same in every config."""
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    values = {key: {repr(config.get(key)) for config in configs.values()} for key in keys}
    return [key for key in keys if len(values[key]) > 1 and key not in UNCOMPARED_KEYS]


def show_keys(folders: list[Path]) -> None:
    """A key gets a second line if mode=eval was given another value than training was."""
    trained = {str(folder): read_config(folder) for folder in folders}
    evaluated = {str(folder): keys for folder in folders if (keys := evaluated_keys(folder))}
    columns: dict[str, Record] = {run: {} for run in trained}
    for key in differing(trained):
        for run, keys in trained.items():
            columns[run][key] = keys.get(key, "")
    for key in differing(evaluated):
        if any(keys.get(key) != trained[run].get(key) for run, keys in evaluated.items()):
            for run, keys in evaluated.items():
                columns[run][f"{key} at mode=eval"] = keys.get(key, "")
    if any(columns.values()):
        table("keys that differ", columns)
    else:
        say("no keys differ")


def show_evaluations(title: str, found: dict[str, Evaluation]) -> None:
    current = {}
    for run, evaluation in found.items():
        done = results.steps_done(Path(run))
        if 0 < evaluation.run_step < done:
            since = f"it was scored at step {evaluation.run_step}, and has trained on to {done}"
            say(f"{run} is left out of the figures {title}: {since}")
        else:
            current[run] = evaluation
    if not current:
        return

    table(title, {run: evaluation.metrics for run, evaluation in current.items()})
    for run, evaluation in current.items():
        if evaluation.trained_on:
            say(f"{run}: {evaluation.trained_on}, so these are not held-out figures")
    first, *others = current
    for run in others:
        say(f"{run} against {first}: {difference(current[first], current[run])}")


def compare_runs(folders: list[Path]) -> None:
    show_keys(folders)
    kinds = {"held out, at the end of training": at_the_end, "held out, by mode=eval": by_mode_eval}
    is_anything_scored = False
    for title, read in kinds.items():
        found = {str(folder): evaluation for folder in folders if (evaluation := read(folder))}
        if found:
            is_anything_scored = True
            say("")
            show_evaluations(title, found)
    if not is_anything_scored:
        say("nothing held out has been scored in these runs. Run mode=eval on each")


def main() -> None:
    parser = argparse.ArgumentParser("plainloop compare", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    try:
        compare_runs(parser.parse_args().runs)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
