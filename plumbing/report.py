"""The end of a run, in words and for report.json: its verdict, and where its best weights are."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path

from plainloop.common import Record, score_of, sign_of
from plainloop.plumbing.identity import keys_of
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.verdict import Score, compare, outcome

CHOSEN_ON_SCORED_ROWS = (
    "best/ was chosen on the held-out rows that also score it, so its score is optimistic"
)


def logged_samples(folder: Path, step: int, split: str) -> list[Record]:
    """Those of one evaluation, from samples.jsonl. If it was made twice, the later one's."""
    opening = json.dumps({"step": step, "split": split}).removesuffix("}").encode()
    latest: list[bytes] = []
    is_inside = False
    with (folder / "samples.jsonl").open("rb") as file:
        for line in file:
            if line.startswith(opening):
                latest = latest if is_inside else []
                latest.append(line)
            is_inside = line.startswith(opening)
    return [json.loads(line) for line in latest]


def trained_on(leaked: int) -> Record:
    """The entry "trained_on", if any of the held-out prompts were."""
    if not leaked:
        return {}
    return {"trained_on": f"{leaked} of the prompts that were scored were trained on"}


def scored_how(
    cfg: RunConfig,
    scores: Sequence[Score],
    metrics: Record,
    code: dict[str, str],  # fingerprints of the code that made the metrics
) -> Record:
    """The entry "score", by which `plainloop compare` knows whether two figures are comparable."""
    score = next((score for score in scores if score.metric in metrics), None)
    if score is None:
        return {}
    judge = ""  # a fingerprint of the rewards or the teacher that the score depends on
    if score.is_of_samples:
        keys = keys_of(cfg)
        teacher = keys["teacher"] if score.metric == "teacher_kl" else None
        named = [keys["rewards"] or [keys["task"], keys["task_args"]], teacher]
        judge = hashlib.sha256(json.dumps([named, code]).encode()).hexdigest()[:16]
    return {"score": dataclasses.asdict(score) | {"judge": judge}}


def verdict(
    folder: Path,
    report: Record,
    scores: Sequence[Score],  # the first that the report has is the one to judge by
    best_score: float | None,  # None if other rows than the report's chose the best weights
    leaked: int,  # held-out prompts that were trained on
) -> Record:
    """The report's entries "verdict" and, if one can be given, "interval"."""
    before, after = report["before"], report["after"]
    score = next((score for score in scores if score.metric in after), None)
    if score is None or None in (before.get(score.metric), after[score.metric]):
        reason = "nothing held out was scored during training"
        if after:  # KTO's margin, for one, needs both labels
            reason = f"the held-out rows give no {scores[-1].metric}"
        return {"verdict": f"{reason}, so there is no verdict."}

    metric = score.metric
    split = "test" if best_score is None else "eval"
    figures = f"before {before[metric]:.3f}, after {after[metric]:.3f}"
    if best_score is not None:
        best = sign_of(metric) * max(score_of([metric], before), best_score)
        figures = f"before {before[metric]:.3f}, best {best:.3f}, last {after[metric]:.3f}"
    if leaked:
        return {
            "verdict": f"{metric}: {figures}. {leaked} of the scored prompts were trained on, so "
            "this does not show whether the model improved. Name others in eval_data."
        }

    samples = [logged_samples(folder, step, split) for step in (0, report["step"])]
    change = compare(score, *samples)
    is_the_reported = change is not None and all(
        math.isclose(ours, reported[metric], rel_tol=1e-4, abs_tol=1e-6)
        for ours, reported in [(change.before, before), (change.after, after)]
    )
    if change is None or not is_the_reported:  # an edited script may make its metric in a new way
        unknown = "samples.jsonl does not add up to these figures, so their noise is unknown"
        return {"verdict": f"held-out {metric}: {figures}. {unknown}."}

    entries: Record = {"verdict": f"held-out {metric}: {figures}. {outcome(metric, change)}."}
    if math.isfinite(change.noise):
        difference = change.after - change.before
        entries["interval"] = {
            "metric": metric,
            "change": difference,
            "low": difference - change.noise,
            "high": difference + change.noise,
            "prompts": change.prompts,
        }
    return entries
