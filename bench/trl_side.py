"""TRL's side of bench/speed.py: python -m bench.trl_side WORKLOAD ROWS STEPS FOLDER [MICRO]"""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from bench.measure import end_turn
from bench.workloads import MODEL, REPLY_TOKENS, variety

CUDA = torch.cuda.is_available()
# On a CPU, the sizes at which TRL has been fastest. On a GPU, a whole group or a whole step.
MICRO_BATCH = {"G": 2, "G_short": 8, "L": 2, "D": 1}
if CUDA:
    MICRO_BATCH = {"G": 8, "G_short": 8, "L": 8, "D": 4}


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.time()


class Stopwatch(TrainerCallback):
    def __init__(self, takes_turns: bool = True) -> None:
        self.takes_turns = takes_turns
        self.steps: list[Any] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(Counter({"began": now()}))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["step_seconds"] = now() - self.steps[-1]["began"]
        if self.takes_turns:
            end_turn()

    def watch(self, owner: Any, method: str, key: str, only_without_grad: bool = False) -> None:
        inner = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), inner(*args, **kwargs)
            if not (only_without_grad and torch.is_grad_enabled()):
                self.steps[-1][key] += now() - start
            return result

        setattr(owner, method, timed)


def main(workload: str, rows: str, steps: str, folder: str, micro_batch: str = "") -> None:
    micro = int(micro_batch or MICRO_BATCH[workload])
    watch = Stopwatch()
    lengths: list[int] = []

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return variety(completions)

    shared: dict[str, Any] = {
        "output_dir": folder,
        "use_cpu": not CUDA,
        "bf16": CUDA,
        "model_init_kwargs": {"dtype": "bfloat16" if CUDA else "float32"},
        "activation_checkpointing": False,
        "max_steps": int(steps),
        "learning_rate": 1e-5,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": (4 if workload == "D" else 16) // micro,
        "save_strategy": "no",
        "report_to": "none",
    }
    parts: dict[str, Any] = {
        "model": MODEL,
        "train_dataset": Dataset.from_list(
            [json.loads(line) for line in Path(rows).read_text().splitlines()]
        ),
        "peft_config": LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        "callbacks": [watch],
    }
    if workload == "D":
        trainer: Any = DPOTrainer(
            args=DPOConfig(beta=0.1, train_sampling_strategy="sequential", **shared), **parts
        )
        watch.watch(trainer.model, "forward", "reference_seconds", only_without_grad=True)
        lengths += [
            len(row[side])
            for row in trainer.train_dataset
            for side in ("chosen_ids", "rejected_ids")
        ]
    else:
        length = REPLY_TOKENS[workload]
        config = GRPOConfig(
            num_generations=8,
            max_completion_length=length,
            beta=0.04,
            shuffle_dataset=False,
            **shared,
        )
        trainer = GRPOTrainer(args=config, reward_funcs=reward, **parts)
        watch.watch(trainer, "_generate", "generate_seconds")
        watch.watch(
            trainer,
            "_get_per_token_logps_and_entropies",
            "reference_seconds",
            only_without_grad=True,
        )
    trainer.train()
    for step in watch.steps:
        step["update_seconds"] = (
            step["step_seconds"] - step["generate_seconds"] - step["reference_seconds"]
        )
        step["gpu_mib"] = torch.cuda.max_memory_allocated() / 2**20 if CUDA else 0
    trained = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    work = {
        "tokens": sum(lengths) / len(lengths),
        "trained": trained,
        "dtype": str(trainer.model.dtype),
    }
    Path(folder, "work.json").write_text(json.dumps(work))
    Path(folder, "metrics.jsonl").write_text(
        "".join(json.dumps(step) + "\n" for step in watch.steps)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
