"""Scoring generated replies, beside transformers' batched `generate`, for docs/speed.md.

python -m bench.scoring [--prompts 200] [--new-tokens 32] [--rounds 2]

Each side loads the model, writes a greedy reply to every prompt, and scores it. Ours is the whole
of `sft.py mode=eval rewards=...`. Only a run at the default size rewrites the page.
"""

import argparse
import functools
import json
import platform
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import plainloop
from bench.measure import ROOT, Trainer, TrainerFailed, end_turn, fill_in, table, take_turns
from bench.workloads import MODEL, WORDS, write_rows
from plainloop.models import hub

QUESTIONS = ["How many things were there?", "Who did that?", "Tell me what happened next."]


@functools.cache
def downloaded() -> Path:
    """Given the model's folder, neither side waits for the hub."""
    return hub.find(MODEL, also=hub.WEIGHT_FILES)


def says_a_number(texts: list[str]) -> list[float]:
    return [float(any(map(str.isdigit, text))) for text in texts]


def make_prompts(count: int) -> list[dict[str, str]]:
    """One to three sentences and a question. Some replies end early, and some reach the cap."""
    draw = random.Random(0)
    prompts = []
    for _ in range(count):
        sentences = [" ".join(map(draw.choice, WORDS)) for _ in range(draw.randint(1, 3))]
        prompts.append({"prompt": " ".join([*sentences, draw.choice(QUESTIONS)])})
    return prompts


def ours(prompts: Path, new_tokens: int, folder: Path) -> list[str]:
    plainloop.run(
        "sft",
        mode="eval",
        model=downloaded(),
        eval_data=prompts,
        rewards=says_a_number,
        max_new_tokens=new_tokens,
        device="cpu",
        out_dir=folder / "run",
    )
    lines = (folder / "run/eval_samples.jsonl").read_text().splitlines()
    return [json.loads(line)["completion"] for line in lines]


def theirs(prompts: Path, new_tokens: int, folder: Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(downloaded(), padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(downloaded(), dtype=torch.float32)
    rows = map(json.loads, prompts.read_text().splitlines())
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    texts = tokenizer.batch_decode(ids[:, inputs.input_ids.size(1) :], skip_special_tokens=True)
    says_a_number(texts)
    return texts


SIDES = {"transformers": theirs, "plainloop": ours}


def run_side(args: argparse.Namespace) -> None:
    """In a process of its own. Imports are not timed, and loading the model is."""
    folder = args.folder / args.side
    downloaded()
    rounds = []
    for _ in range(args.rounds):
        start = time.perf_counter()
        texts = SIDES[args.side](args.folder / "prompts.jsonl", args.new_tokens, folder)
        rounds.append({"step_seconds": time.perf_counter() - start, "texts": texts})
        end_turn()
    folder.mkdir(exist_ok=True)
    write_rows(folder / "metrics.jsonl", rounds)


def time_both(args: argparse.Namespace, folder: Path) -> str:
    write_rows(folder / "prompts.jsonl", make_prompts(args.prompts))
    command = ["-m", "bench.scoring", *sys.argv[1:], f"--folder={folder}"]
    sides = [Trainer(folder / name, [*command, f"--side={name}"]) for name in SIDES]
    take_turns(sides)

    texts: list[Any] = [side.steps[-1]["texts"] for side in sides]
    same = sum(a == b for a, b in zip(*texts, strict=True))
    if same < 0.9 * args.prompts:  # rounding may tip a few near ties
        sys.exit(f"only {same} of {args.prompts} replies are the same, so the work differs")
    seconds = [statistics.fmean(step["step_seconds"] for step in side.steps) for side in sides]
    rows = []
    for name, side, own in zip(SIDES, sides, seconds, strict=True):
        rows.append([name, f"{own:.1f}", f"{own / seconds[0]:.2f}", f"{side.peak_mib:.0f}"])
    return table(["Side", "Seconds", "Share of transformers' time", "Peak MiB"], rows) + (
        f"\n{same} of {args.prompts} replies are the same. {platform.machine()}, "
        f"{torch.get_num_threads()} threads; torch {torch.__version__}, "
        f"transformers {transformers.__version__}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return run_side(args)
    with tempfile.TemporaryDirectory() as folder:
        text = time_both(args, Path(folder))
    print(text)
    if not sys.argv[1:]:
        fill_in(ROOT / "docs/speed.md", {"scoring": text})


if __name__ == "__main__":
    try:
        main()
    except TrainerFailed as failure:
        sys.exit(str(failure))
