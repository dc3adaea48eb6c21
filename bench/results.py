"""Run the experiments, and redraw the tables and figures of docs/results.md.

    python -m bench.results [--real] [--recordings FOLDER] [--jobs 2]

With no option it runs the tiny ones, which download nothing. --real adds sentiment, and
--recordings adds speech. Finished runs in runs/results are reused: delete it to start afresh.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import figures
from bench.experiments import FOLDER, SUITES, TINY, Suite, python, results, run, span
from bench.measure import ROOT, fill_in, table

DOCS = ROOT / "docs"


def suite_table(suite: Suite) -> str:
    rows = []
    for name, words in suite.runs.items():
        runs = results(name)
        row = [name, f"`{words}`"]
        stages = [stage for stage in ("before", "after") if runs[0].get(stage)]
        for key in suite.metrics:
            row.append(" → ".join(span([r[stage].get(key) for r in runs]) for stage in stages))
        rivals = list(runs[0].get("baselines", ()))
        row += [span([r["baselines"][rival] for r in runs]) for rival in rivals]
        rows.append(row)
    return table(["Run", "Config", *suite.metrics, *rivals], rows)


def sentiment_table() -> str:
    rows = []
    for name, key in (("GRPO", "reward"), ("DPO", "quality")):
        runs = results(f"sentiment, {name}")
        rewards = [span([r[stage][key] for r in runs]) for stage in ("before", "after")]
        kl = span([r["after"]["sequence_kl"] for r in runs], digits=1)
        config = f"`{SUITES['sentiment'].runs['sentiment, ' + name]}`"
        rows.append([name, config, " → ".join(rewards), kl, span([r["seconds"] for r in runs], 0)])
    return table(["Run", "Config", "P(positive)", "KL at the end", "Seconds"], rows)


def speech_rivals(recordings: Path) -> Any:
    path = FOLDER / "speech_rivals.json"
    if not path.exists():
        python("-m", "bench.voices", str(recordings))
    return json.loads(path.read_text())


def speech_tables(found: dict[str, Any]) -> dict[str, str]:
    speakers = sorted(found["voices"]["Base"])
    rows = []
    for name, counts in found["voices"].items():
        rows.append([name, *(f"{counts.get(s, 0) / sum(counts.values()):.2f}" for s in speakers)])
    return {
        "real_clips": f"Real clips, through the same codec, score {span(found['real'])}.\n",
        "voices": table(["Share of clips", *speakers], rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--recordings", type=lambda text: Path(text).resolve())
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()

    chosen: dict[str, list[str]] = {name: [] for name in TINY}  # each with the keys for its data
    if args.real:
        chosen["sentiment"] = []
    if args.recordings:
        chosen["speech"] = chosen["speech_kl"] = [f"task_args={{recordings: {args.recordings}}}"]
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = []
        for suite, data_keys in chosen.items():
            for name, words in SUITES[suite].runs.items():
                jobs += [pool.submit(run, name, words, s, data_keys) for s in SUITES[suite].seeds]
        for job in jobs:
            job.result()

    parts = {name: suite_table(SUITES[name]) for name in chosen}
    figures.learning_curves().savefig(DOCS / "curves.png", dpi=80)
    figures.spectrograms().savefig(DOCS / "spectrograms.png", dpi=80)
    if args.real:
        parts["sentiment"] = sentiment_table()
        figures.reward_against_kl().savefig(DOCS / "sentiment.png", dpi=90)
    if args.recordings:
        parts |= speech_tables(speech_rivals(args.recordings))
        figures.reward_against_judge().savefig(DOCS / "speech.png", dpi=90)
    fill_in(DOCS / "results.md", parts)


if __name__ == "__main__":
    main()
