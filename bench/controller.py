"""reinforce.py on a real language model, for docs/results.md.

python -m bench.controller

No small model follows reinforce.py's strategies, so sft.py first teaches them to SmolLM2-135M. It
is shown what each one does, and never which to choose. Then it is frozen, and a controller learns
to choose. Each kind of problem needs its own chain:

    3+4-2         Next: 7-2                           Answer: 5
    9-(2+4)       Decompose: 9-6                      Answer: 3
    x+2=7         Explore: 7-2                        Answer: 5
    week+2        Recall: 7+2                         Answer: 9
    week-(2+1)    Decompose: week-3    Recall: 7-3    Answer: 4
"""

import itertools
import json
import random
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import yaml

from bench.experiments import FOLDER, folder_of, python, span
from bench.measure import ROOT, fill_in, table
from bench.workloads import MODEL, write_rows
from reinforce import STRATEGIES

SEEDS = (0, 1, 2)
FACTS = {"pair": 2, "trio": 3, "quartet": 4, "hand": 5, "cube": 6, "week": 7, "spider": 8}
# In a form, d stands for a digit, s for a sign and f for a fact.
SYMBOLS = {"d": "123456789", "s": "+-", "f": list(FACTS)}
FORMS = {
    "chain": ["dsdsd"],
    "bracket": ["ds(dsd)"],
    "unknown": ["xsd=d"],
    "fact": ["fsd", "dsf"],
    "both": ["fs(dsd)"],
}
LARGEST = 9  # no number along the way is larger, or negative
ONE_SUM = r"(\d+)([-+])(\d+)"
PROBLEMS_A_KIND = {"train": 400, "eval": 12, "test": 40}
SFT_STEPS, SFT_ROWS = 300, 16

CONTROLLER = {
    "chat": False,
    "rewards": {"last_number": 2.0},  # 2 or 0 gives the same advantages as +1 or -1
    "strategies": {name: f"{{step}} {name}:" for name in STRATEGIES},
    "step_prompt": "{edges}",
    "max_nodes": 2,
    "max_parents": 1,
    "max_new_tokens": 8,
    "token_budget": 20,
    "micro_batch": 128,
    "steps": 80,
    "prompts_per_step": 8,
    "group_size": 8,
    "lr": 3e-3,
    "baseline": "leave_one_out",
    "entropy_weight": 0.2,
    "entropy_steps": 80,
    "eval_every": 20,
    "search_chains": 43,  # all that have up to two steps
    "search_problems": 200,
}


def add_up(match: re.Match[str]) -> str:
    total = int(match[1]) + int(match[2] + match[3])
    if not 0 <= total <= LARGEST:
        raise OverflowError
    return str(total)


def follow(strategy: str, text: str) -> str:
    """What a strategy makes of a text. Where it does not apply, the same text."""
    if strategy in ("Next", "Answer"):
        return re.sub(f"^{ONE_SUM}", add_up, text)
    if strategy == "Decompose":
        return re.sub(rf"\({ONE_SUM}\)", add_up, text)
    if strategy == "Recall":
        return re.sub("|".join(FACTS), lambda fact: str(FACTS[fact[0]]), text)
    if strategy == "Explore" and text.startswith("x"):
        return text[4:] + {"+": "-", "-": "+"}[text[1]] + text[2]
    return text


def solution(problem: str) -> list[str]:
    """The problem, each step from it, and the answer."""
    steps = [problem]
    for strategy in ("Explore", "Decompose", "Recall", "Next", "Answer"):
        steps.append(follow(strategy, steps[-1]))
    return list(dict.fromkeys(steps))


def problems(split: str) -> list[dict[str, str]]:
    """A checksum keeps a tenth of all problems for validation, and a quarter for the test."""
    splits = ["eval"] * 2 + ["test"] * 5 + ["train"] * 13
    rows = []
    for kind, forms in FORMS.items():
        found = []
        for form in forms:
            for parts in itertools.product(*(SYMBOLS.get(symbol, symbol) for symbol in form)):
                problem = "".join(parts)
                try:
                    answer = solution(problem)[-1]
                except OverflowError:
                    continue
                if splits[zlib.crc32(problem.encode()) % len(splits)] == split:
                    found.append({"prompt": problem, "answer": answer, "kind": kind})
        random.Random(0).shuffle(found)
        rows += found[: PROBLEMS_A_KIND[split]]
    return rows


def lessons(train: list[dict[str, str]]) -> list[dict[str, str]]:
    """Single steps, from training problems. Answer is shown on one sum only, or on its result."""
    draw = random.Random(0)
    by_kind = [[row for row in train if row["kind"] == kind] for kind in FORMS]
    rows = []
    for _ in range(SFT_STEPS * SFT_ROWS):
        steps = solution(draw.choice(draw.choice(by_kind))["prompt"])
        text = draw.choice(steps[:-1] if draw.random() < 0.9 else steps)
        shown = STRATEGIES if text in steps[-2:] else STRATEGIES[:-1]
        useful = [strategy for strategy in shown if follow(strategy, text) != text]
        strategy = draw.choice(useful if useful and draw.random() < 0.7 else shown)
        rows.append({"prompt": f"{text} {strategy}:", "completion": follow(strategy, text)})
    return rows


def teach() -> str:
    run = folder_of("strategies", 0)
    data = write_rows(FOLDER / "lessons.jsonl", lessons(problems("train")))
    keys = [f"model={MODEL}", f"data={data}", "chat=false", "lora_rank=16", "lora_alpha=32"]
    keys += [f"steps={SFT_STEPS}", f"rows_per_step={SFT_ROWS}", "eval_size=16"]
    keys += ["lr=1e-3", "lr_warmup=10", "lr_decay=linear"]
    python("sft.py", *keys, f"eval_every={SFT_STEPS}", f"out_dir={run}")
    return f"{run}/final"


def steer(seed: int) -> dict[str, Any]:
    run = folder_of("real controller", seed)
    python("reinforce.py", f"{FOLDER}/controller.yaml", f"seed={seed}", f"out_dir={run}")
    return json.loads((run / "report.json").read_text())


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    files = {"data": "train", "eval_data": "eval", "test_data": "test"}
    config = CONTROLLER | {"model": teach()}
    for key, split in files.items():
        config[key] = str(write_rows(FOLDER / f"controller_{split}.jsonl", problems(split)))
    (FOLDER / "controller.yaml").write_text(yaml.safe_dump(config))
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(steer, SEEDS))

    names = {"direct": "No steps", "random": "A random chain", "best_fixed": "The best fixed chain"}
    rows = [[name, span([r["baselines"][key] for r in reports])] for key, name in names.items()]
    rows.append(["The controller", span([r["after"]["accuracy"] for r in reports])])
    fill_in(ROOT / "docs/results.md", {"controller": table(["Policy", "Test accuracy"], rows)})


if __name__ == "__main__":
    main()
