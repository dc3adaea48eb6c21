"""GRPO beside SFT and prompting on TREC, for docs/results.md.

python -m bench.trec FOLDER      it holds trec_train.jsonl and trec_test.jsonl

Each method tries the same rates on a validation split, with the same questions. Only the runs at
its best rate ever see the test set. Finished runs in runs/results are reused.
"""

import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import yaml
from torch import Tensor

import grpo
from bench.experiments import FOLDER, folder_of, python
from bench.measure import ROOT, fill_in, table
from bench.workloads import write_rows
from plainloop import common
from plainloop.models import loading
from plainloop.models.decoder import LM
from plainloop.plumbing.config import load_config
from plainloop.plumbing.problems import ProblemJob

SEEDS = (0, 1, 2)
RATES = (1e-4, 3e-4, 1e-3)
VALIDATION_SIZE = 500
SHOTS_A_CLASS = 2
TRAIN, VALIDATION = FOLDER / "trec_train.jsonl", FOLDER / "trec_validation.jsonl"
SFT_CONFIG = FOLDER / "trec_sft.yaml"
METHODS = {"SFT": ["sft.py", str(SFT_CONFIG)], "GRPO": ["grpo.py", "grpo_trec"]}


def prepare(folder: Path) -> None:
    """Split the training questions, and give SFT the prompt, adapter and schedule that GRPO has."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows = list(map(json.loads, (folder / "trec_train.jsonl").read_text().splitlines()))
    random.Random(0).shuffle(rows)
    write_rows(VALIDATION, rows[:VALIDATION_SIZE])
    write_rows(TRAIN, rows[VALIDATION_SIZE:])

    theirs = yaml.safe_load((ROOT / "configs/grpo_trec.yaml").read_text())
    shared = "model prompt_template chat lora_rank lora_alpha steps lr_warmup lr_decay".split()
    own = {"rows_per_step": theirs["prompts_per_step"], "completion_template": " {answer}"}
    SFT_CONFIG.write_text(yaml.safe_dump({key: theirs[key] for key in shared} | own))


def train(method: str, rate: float, seed: int) -> Path:
    run = folder_of(f"TREC {method} {rate}", seed)
    keys = [f"data={TRAIN}", f"eval_data={VALIDATION}", f"lr={rate}", f"seed={seed}"]
    if not (run / "final").exists():
        python(*METHODS[method], *keys, "eval_every=0", f"out_dir={run}")
    return run


def accuracy(run: Path, questions: Path) -> float:
    """One judge for both methods: the likeliest first token must be the label."""
    judged = run.with_name(f"{run.name}-{questions.stem}")
    keys = [f"model={run}/final", f"data={TRAIN}", f"eval_data={questions}", f"out_dir={judged}"]
    if not (judged / "eval.json").exists():
        python("grpo.py", "grpo_trec", *keys, "mode=eval", "beta=0")
    return json.loads((judged / "eval.json").read_text())["accuracy"]


def tuned(test: Path, method: str) -> list[str]:
    """A row of the table."""
    validated = {rate: accuracy(train(method, rate, SEEDS[0]), VALIDATION) for rate in RATES}
    rate = max(RATES, key=validated.__getitem__)
    runs = [train(method, rate, seed) for seed in SEEDS]
    scores = [accuracy(run, test) for run in runs]
    return [f"{method}, lr={rate:g}", listed([*validated.values()]), listed(scores)]


def listed(scores: list[float]) -> str:
    return ", ".join(f"{score:.2f}" for score in scores)


def next_token_logp(model: LM, prompts: list[list[int]], start: list[int]) -> Tensor:
    """After `start` and then each prompt: (prompts, vocabulary). `start` is read only once."""
    parts = []
    for batch in common.batches(prompts, 50):
        if start:
            hidden = model.read([start] * len(batch), [[*prompt, 0] for prompt in batch])
            last = hidden[torch.tensor([len(prompt) + 1 for prompt in batch]).cumsum(dim=0) - 1]
        else:
            last = model.read(batch, [[0]] * len(batch))
        parts.append(model.head(last).log_softmax(dim=-1))
    return torch.cat(parts)


@torch.no_grad()
def prompted(test: Path) -> list[list[str]]:
    """The rows of the methods that train nothing, and have nothing to tune."""
    keys = [f"data={TRAIN}", f"eval_data={test}", f"out_dir={FOLDER}/unused"]
    cfg = load_config(grpo.Config, ["grpo_trec", *keys])
    job = ProblemJob(cfg, torch.device("cpu"))
    data, _ = job.read_problems(None, with_gold=False)
    encode = job.tokenizer.encode
    prompts = [list(row.prompt_ids) for row in data.held_out]
    golds = torch.tensor([encode(" " + row["answer"])[0] for row in data.held_out])
    labels = golds.unique()

    def share_right(guesses: Tensor) -> float:
        return (guesses == golds).float().mean().item()

    model = loading.load_model(cfg.model, job.device)
    logp = next_token_logp(model, prompts, start=[])
    # Take away each class's mean log-probability, so that the prompt favours none.
    calibrated = logp[:, labels] - logp[:, labels].mean(dim=0)
    few_shot = []
    for seed in SEEDS:
        seen: Counter[str] = Counter()
        examples = ""
        for row in random.Random(seed).sample(list(data.train), 400):
            seen[row["answer"]] += 1
            if seen[row["answer"]] <= SHOTS_A_CLASS:
                examples += f"{row['prompt']} {row['answer']}\n\n"
        few_shot.append(share_right(next_token_logp(model, prompts, encode(examples)).argmax(1)))
    scores = {
        "Zero-shot": [share_right(logp.argmax(dim=1))],
        "Zero-shot, calibrated": [share_right(labels[calibrated.argmax(dim=1)])],
        "Two examples of each class in the prompt": few_shot,
    }
    return [[name, "", listed(own)] for name, own in scores.items()]


def main(folder: Path) -> None:
    prepare(folder)
    test = folder / "trec_test.jsonl"
    with ThreadPoolExecutor(2) as pool:
        trained = list(pool.map(partial(tuned, test), METHODS))
    header = [
        "Method",
        "Validation accuracy, at each learning rate",
        "Test accuracy, for each seed",
    ]
    fill_in(ROOT / "docs/results.md", {"trec": table(header, prompted(test) + trained)})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
