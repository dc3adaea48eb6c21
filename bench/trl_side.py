"""TRL's nearest trainer to each of our scripts, giving up its turn after each step.

    python -m bench.trl_side WORKLOAD_AS_JSON ROWS FOLDER

In all of them TRL pads a micro-batch to its longest row (on an H100, to a multiple of 128), and
reads a prompt once for each of its replies. What else differs is said at each trainer.
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, TrainerCallback

from bench.measure import end_turn
from bench.workloads import GROUP, LEARNING_RATE, LORA_ALPHA, TEACHER, Row, Workload, variety

CUDA = torch.cuda.is_available()
DTYPE = "bfloat16" if CUDA else "float32"
SEED = 42
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
WHOLE_ROWS_IN_ORDER = {"max_length": None, "train_sampling_strategy": "sequential"}


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.time()


class Stopwatch(TrainerCallback):
    """Keeps each step's metrics, under the names that our scripts give them."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.lengths: list[int] = []  # in tokens: see `sides.work_of`

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(defaultdict(float, began=now()))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        step = self.steps[-1]
        step["step_seconds"] = now() - step["began"]
        before_update = step["generate_seconds"] + step["reference_seconds"]
        step["update_seconds"] = step["step_seconds"] - before_update
        step["gpu_mib"] = torch.cuda.max_memory_allocated() / 2**20 if CUDA else 0
        end_turn()

    def time_sampling(self, trainer: Any) -> None:
        inner = trainer._generate

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = inner(*args, **kwargs)
            self.steps[-1]["generate_seconds"] += now() - start
            _, replies, *_ = result
            self.lengths += map(len, replies)
            return result

        trainer._generate = timed

    def time_reference(self, owner: Any, method: str) -> None:
        """The policy goes through the same method, but with a gradient."""
        inner = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                return inner(*args, **kwargs)
            start = now()
            result = inner(*args, **kwargs)
            self.steps[-1]["reference_seconds"] += now() - start
            return result

        setattr(owner, method, timed)

    def count_tokens(self, trainer: Any, *columns: str) -> None:
        """A text is these columns of TRL's own encoding, end to end."""
        self.lengths += [sum(len(row[key]) for key in columns) for row in trainer.train_dataset]


# --------------------------------------------------------------------------------------------------
# What every trainer gets


def options(workload: Workload, folder: Path) -> dict[str, Any]:
    """For its config."""
    micro = min(workload.trl_micro, workload.examples)
    if workload.examples % micro:
        sys.exit(f"a micro-batch of {micro} does not divide a step of {workload.examples}")
    return {
        "output_dir": str(folder),
        "seed": SEED,
        "use_cpu": not CUDA,
        "bf16": CUDA,
        # Weights that are trained are float32, as ours are.
        "model_init_kwargs": {"dtype": DTYPE if workload.lora_rank else "float32"},
        "activation_checkpointing": False,
        "max_steps": workload.steps,
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": workload.examples // micro,
        "save_strategy": "no",
        "report_to": "none",
    }


def parts(workload: Workload, rows: list[Row], task: str = "CAUSAL_LM") -> dict[str, Any]:
    """For the trainer itself."""
    given = {"model": workload.model, "train_dataset": Dataset.from_list(rows)}
    if workload.lora_rank:
        # peft's "all-linear" would adapt a mixture's experts and its router too, and we do not.
        targets = ATTENTION if "num_experts" in workload.shape else "all-linear"
        given["peft_config"] = LoraConfig(
            r=workload.lora_rank, lora_alpha=LORA_ALPHA, target_modules=targets, task_type=task
        )
    if workload.quantize == "nf4":
        # The config that our loader makes. On a GPU TRL then trains a bfloat16 adapter; ours stays
        # float32.
        given["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPE
        )
    return given


# --------------------------------------------------------------------------------------------------
# The trainers


def sft(workload: Workload, rows: list[Row], folder: Path, watch: Stopwatch) -> Any:
    """The same loss, on the reply alone. TRL also logs the entropy and the token accuracy.

    Its `packing` and `padding_free` are off, since they need FlashAttention to keep rows apart.
    """
    config = trl.SFTConfig(**options(workload, folder), **WHOLE_ROWS_IN_ORDER)
    trainer = trl.SFTTrainer(args=config, **parts(workload, rows))
    watch.count_tokens(trainer, "input_ids")
    return trainer


def kto(workload: Workload, rows: list[Row], folder: Path, watch: Stopwatch) -> Any:
    """The same four passes: the policy and the reference, each on the rows and on mismatched ones.

    TRL mismatches replies within a micro-batch, so that needs 2 rows; we do within a step.
    """
    config = trl.KTOConfig(beta=0.1, **options(workload, folder), **WHOLE_ROWS_IN_ORDER)
    trainer = trl.KTOTrainer(args=config, **parts(workload, unshuffled(rows)))
    watch.time_reference(trainer.model, "forward")
    watch.count_tokens(trainer, "prompt_ids", "completion_ids")
    return trainer


def unshuffled(rows: list[Row]) -> list[Row]:
    """KTOTrainer always shuffles. These are the rows in the order that it shuffles into `rows`."""
    places = Dataset.from_dict({"place": list(range(len(rows)))}).shuffle(seed=SEED)["place"]
    row_at = dict(zip(places, rows, strict=True))
    return [row_at[place] for place in range(len(rows))]


def lm_dpo(workload: Workload, rows: list[Row], folder: Path, watch: Stopwatch) -> Any:
    """The same loss. On both sides the reference reads a pair in the step that trains on it."""
    config = trl.DPOConfig(beta=0.1, **options(workload, folder), **WHOLE_ROWS_IN_ORDER)
    trainer = trl.DPOTrainer(args=config, **parts(workload, rows))
    watch.time_reference(trainer.model, "forward")
    watch.count_tokens(trainer, "prompt_ids", "chosen_ids")
    watch.count_tokens(trainer, "prompt_ids", "rejected_ids")
    return trainer


def reward_model(workload: Workload, rows: list[Row], folder: Path, watch: Stopwatch) -> Any:
    """The same loss and the same new layer. TRL's starts at random, and ours at 0."""
    config = trl.RewardConfig(**options(workload, folder), **WHOLE_ROWS_IN_ORDER)
    trainer = trl.RewardTrainer(args=config, **parts(workload, rows, task="SEQ_CLS"))
    watch.count_tokens(trainer, "chosen_ids")  # here these hold the prompt too
    watch.count_tokens(trainer, "rejected_ids")
    return trainer


def grpo(workload: Workload, rows: list[Row], folder: Path, watch: Stopwatch) -> Any:
    """TRL samples with transformers' `generate`, which runs every row until the last has ended."""
    config = trl.GRPOConfig(
        num_generations=GROUP,
        max_completion_length=workload.reply[1],
        beta=workload.beta,
        router_aux_loss_coef=0.0,  # we give a mixture of experts no load-balancing loss
        shuffle_dataset=False,
        **options(workload, folder),
    )
    trainer = trl.GRPOTrainer(args=config, reward_funcs=variety, **parts(workload, rows))
    watch.time_sampling(trainer)
    watch.time_reference(trainer, "_get_per_token_logps_and_entropies")
    return trainer


def distill(workload: Workload, rows: list[Row], folder: Path, watch: Stopwatch) -> Any:
    """The student writes one reply to each prompt, as in `grpo`, and both models read it.

    TRL sums the reverse KL over the vocabulary, where we estimate it from the token that was drawn.
    Both need all of both models' logits, so only the arithmetic after the heads differs.
    """
    config = trl.DistillationConfig(
        beta=1.0,  # the reverse KL
        max_completion_length=workload.reply[1],
        teacher_model_init_kwargs={"dtype": DTYPE},
        shuffle_dataset=False,
        **options(workload, folder),
    )
    trainer = trl.DistillationTrainer(args=config, teacher_model=TEACHER, **parts(workload, rows))
    watch.time_sampling(trainer)
    return trainer


TRAINERS: dict[str, Callable[[Workload, list[Row], Path, Stopwatch], Any]] = {
    build.__name__: build for build in (sft, kto, lm_dpo, reward_model, grpo, distill)
}


def main(workload: Workload, data: Path, folder: Path) -> None:
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    watch = Stopwatch()
    trainer = TRAINERS[workload.script](workload, rows, folder, watch)
    trainer.add_callback(watch)
    trainer.train()
    work = {
        "tokens": statistics.fmean(watch.lengths),
        "trained": sum(p.numel() for p in trainer.model.parameters() if p.requires_grad),
        "dtype": str(torch.bfloat16 if trainer.args.bf16 else trainer.model.dtype),
    }
    (folder / "work.json").write_text(json.dumps(work))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in watch.steps))


if __name__ == "__main__":
    described, data, folder = sys.argv[1:]
    main(Workload(**json.loads(described)), Path(data), Path(folder))
