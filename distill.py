"""On-policy distillation: a small model, the student, learns to write as a larger one does.

Agarwal et al. 2023, arXiv 2306.13649, and Gu et al. 2023, arXiv 2306.08543.

The idea. One way to copy a teacher is sft.py on the teacher's replies. But the student then only
ever reads the teacher's text, and is lost after its own first slip. So turn it round: the student
writes, and the teacher grades every token. All that this needs is prompts.

    A    = log p_teacher(token) - log p_student(token)          held constant: the "advantage"
    loss = mean over the student's tokens of  -A * log p_student(token)

Why this works. At one position, the reverse KL is the sum over the vocabulary of p_student * -A.
Its gradient is the sum of p_student * -A * grad log p_student, as the rest adds up to 0. The
student drew the token from p_student, so on average the loss has that very gradient. It is
grpo.py's policy gradient, but with a reward for every token in place of one for the whole reply.

One reply by hand. The prompt is "2 + 3 =", and the student wrote "6" and the end token:

    token     p_student    p_teacher      A       d loss / d log p_student
    "6"          0.4         0.05       -2.08       +1.04
    end          0.5         1.0        +0.69       -0.35

A step against the gradient makes "6" less likely and the end token likelier: the student is told
which of its tokens was the mistake. The mean of -A, 0.69, estimates the reverse KL in nats a token.

Why "reverse"? sft.py's loss is the forward KL, which punishes a student for missing anything that
the teacher might say. This one punishes it for saying what the teacher would not. A student that is
too small to do all that the teacher does then does a part of it well, and not all of it badly.

Run it:

    python distill.py configs/distill_char.yaml                        tiny models; no download
    python distill.py model=SMALL teacher=LARGE data=prompts.jsonl     two models of one family

What to expect. Watch the held-out `teacher_kl` fall. The loss means little.

Departures from the papers. Agarwal et al. sum over the whole vocabulary at each position, which has
less noise but needs both models' logits. Gu et al. also credit a token with what follows it.

Read `distill_loss`, then `train`. Shapes: B rows in a micro-batch, T tokens.
"""

import os
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plainloop import common
from plainloop.common import Record, averages, gather, shard, standard_errors
from plainloop.inputs import batching
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.inputs.splits import Data
from plainloop.models import loading
from plainloop.models.decoder import LM
from plainloop.models.devices import pick_device
from plainloop.models.key_types import Count, NonNegative, Sampling, Shaping, Share, Weights
from plainloop.models.messages import UserError, warn
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.rows import pad
from plainloop.models.sampler import Completion
from plainloop.models.saving import save_model
from plainloop.plumbing.launch import launch
from plainloop.plumbing.run import Run


@dataclass
class Config(loading.TuningKeys, loading.LMConfig):
    """Distillation's own keys. `--help` lists them with all the others."""

    # the model to learn from, named as `model` is; its tokens must have the student's ids
    teacher: Weights = ""
    prompts_per_step: Count = 16  # over all ranks
    group_size: Count = 1  # completions of each prompt
    eval_samples: Sampling[Count] = 1  # completions of each held-out prompt
    max_new_tokens: Shaping[Sampling[Count]] = 256  # the length cap of a completion
    # of both models; 0 is greedy, for eval and sample only
    temperature: Sampling[NonNegative] = 1.0
    # sample only from the likeliest tokens that hold this much probability
    top_p: Sampling[Share] = 1.0

    usual_rates = (1e-5, 1e-4)  # the default lr for a real model: all weights, and LoRA

    def __post_init__(self) -> None:
        if self.mode == "train" and self.temperature == 0:
            raise UserError("temperature must be above 0 to train: the loss is a mean over samples")

    def starting_weights(self) -> dict[str, Any]:
        """A run is held to its teacher's weights too."""
        names = {"model": "teacher", "adapter": "teacher's adapter"}
        if self.mode in ("train", "eval"):
            with loading.another_model(self, self.teacher, "teacher") as teacher:
                theirs = {names[key]: base for key, base in teacher.starting_weights().items()}
        else:  # nothing reads it, so it may be gone
            recorded = self.run_folder.record().get("bases", {})
            theirs = {key: recorded[key] for key in names.values() if key in recorded}
        return super().starting_weights() | theirs


# --------------------------------------------------------------------------------------------------
# The loss


def distill_loss(
    logp: torch.Tensor,  # (B, T) the student's log p of the tokens that it wrote, with a gradient
    teacher_logp: torch.Tensor,  # (B, T) the teacher's log p of the same tokens
    mask: torch.Tensor,  # (B, T) False on padding
    count: int,  # the tokens of the whole step, of which these B rows may be only a part
) -> tuple[torch.Tensor, torch.Tensor]:
    """These rows' part of the step's loss, and for the log their part of the mean reverse KL."""
    # Why detach? Through A, the gradient would only add a term whose mean is 0: pure noise.
    advantages = (teacher_logp - logp).detach()
    loss = -(advantages * logp)[mask].sum() / count
    return loss, -advantages[mask].sum() / count


# --------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, setup: "Setup", run: Run, student: LM, teacher: LM) -> None:
    params = [p for p in student.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, student)
    rows = setup.data.train

    for step in run.steps(student, optimizer, len(rows), cfg.prompts_per_step):
        # 1. The student writes. This rank has its own completions, and every rank's records.
        drawn = common.draw_rows(len(rows), cfg.prompts_per_step, cfg.seed, step)
        problems = [rows[i] for i in drawn for _ in range(cfg.group_size)]
        completions, records = rollouts(cfg, setup, student, problems, step)
        count = sum(record["tokens"] for record in records)
        run.lap("generate")  # a stopwatch, for the log

        # 2. The teacher grades every token. Then the loss and its gradient.
        teacher_logp = grade(cfg, teacher, completions)
        totals = accumulate_gradient(cfg, student, completions, teacher_logp, count)

        # 3. Sum over the ranks, cap the gradient's norm, and step.
        if not cfg.shard:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        grad_norm = torch.nn.utils.clip_grad_norm_(params, cfg.max_grad_norm)
        if run.allows_update(grad_norm):
            optimizer.step()
        optimizer.zero_grad()

        # 4. Log, and evaluate and save if it is time to.
        total_loss, total_kl = torch.tensor(gather(totals)).sum(dim=0).tolist()
        run.end_step({"loss": total_loss, "teacher_kl": total_kl} | averages(records), records)


@retried_if_out_of_memory
def accumulate_gradient(
    cfg: Config, student: LM, completions: list[Completion], teacher_logp: Tensor, count: int
) -> list[list[float]]:
    """A micro-batch at a time, each adding to the gradient. Returns each one's loss and KL."""
    _, mask = pad([one.ids for one in completions], student.device)
    totals = [[0.0, 0.0]]
    for batch in batching.completion_batches(cfg, student, completions):
        logp = batching.completion_logprobs(student, completions, batch, cfg.temperature)  # (B, T)
        loss, kl = distill_loss(logp, teacher_logp[batch], mask[batch], count)
        loss.backward()
        totals.append([loss.item(), kl.item()])
        del logp, loss  # free what is left of the graph before the next pass
    return totals


def grade(cfg: Config, teacher: LM, completions: list[Completion]) -> Tensor:
    """The teacher's log p of each token that the student wrote: (completions, T)."""
    # A head may have spare rows past its last token, and the student's may have more of them.
    last = teacher.vocab_size - 1
    known = [replace(one, ids=[min(token, last) for token in one.ids]) for one in completions]
    return batching.scored_by(cfg, teacher, known, cfg.temperature or 1)


def rollouts(
    cfg: Config, setup: "Setup", student: LM, problems: list[Row], step: int
) -> tuple[list[Completion], list[Record]]:
    """A completion for each problem. Step 0 means evaluation. `rewards` are only measured."""
    G = cfg.group_size if step > 0 else cfg.eval_samples
    mine = shard(len(problems), together=G)
    purpose = ("tokens", step)
    completions = batching.sample_replies(cfg, student, setup.tokenizer, problems, mine, purpose)
    rows = [problems[i] for i in mine]
    scores = setup.rewards.score_text(rows, completions, step, [i // G for i in mine])
    return completions, gather(list(map(batching.as_record, rows, completions, scores)))


def evaluate(cfg: Config, setup: "Setup", student: LM, teacher: LM) -> tuple[Record, list[Record]]:
    """The reverse KL on held-out prompts, always with the same random numbers."""
    rows = [row for row in setup.data.held_out for _ in range(cfg.eval_samples)]
    completions, records = rollouts(cfg, setup, student, rows, step=0)
    logp = batching.scored_by(cfg, student, completions, cfg.temperature or 1)
    sums = gather((logp - grade(cfg, teacher, completions)).sum(dim=1).tolist())  # padding holds 0
    for record, total in zip(records, sums, strict=True):
        record["teacher_kl"] = total / record["tokens"]

    tokens = sum(record["tokens"] for record in records)
    errors = standard_errors(records, cfg.eval_samples, ["teacher_kl", "reward", "accuracy"])
    metrics = averages(records) | errors
    del metrics["teacher_kl"]  # that of the report is a mean over tokens, and not over rows
    return {"teacher_kl": sum(sums) / tokens} | metrics, records


# --------------------------------------------------------------------------------------------------
# Distributed helpers. Every script has the same two, so that its whole loop is in one file.


def init_distributed(device: torch.device) -> None:
    """Join the other processes, or "ranks", that torchrun started, if there are any."""
    if "RANK" in os.environ and not dist.is_initialized():
        # NCCL carries tensors between GPUs. gloo carries all that lives on the CPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # Told its GPU, NCCL connects now. A fault then shows at once, and not after a rollout.
        gpu = device if device.type == "cuda" else None
        dist.init_process_group(backend, timeout=timedelta(hours=2), device_id=gpu)


def sync_gradients(params: list[Any]) -> None:
    """Add up the ranks' gradients, so that every rank takes the same step.

    Each rank has divided its loss by a count over all ranks, so this sum is the true mean.
    DistributedDataParallel would start sending during the backward pass, which is faster, but it
    averages the ranks equally and needs each of them to have rows.
    """
    for p in params:
        if p.grad is None:  # this rank had no rows
            p.grad = torch.zeros_like(p)
    if dist.is_initialized():
        with common.in_few_tensors([p.grad for p in params]) as messages:
            for message in messages:
                dist.all_reduce(message)


# --------------------------------------------------------------------------------------------------
# Starting up


class Setup:
    """All that the config names, but the models. It is read first, so mistakes show at once."""

    def __init__(self, cfg: Config) -> None:
        encoder = Encoder(cfg)
        self.task = encoder.task
        self.tokenizer = ours = encoder.tokenizer
        if cfg.mode in ("train", "eval"):
            with loading.another_model(cfg, cfg.teacher, "teacher") as teacher:
                theirs = loading.load_tokenizer(teacher, self.task)
            if teacher.system_prompt not in ("", cfg.system_prompt):
                warn("the teacher reads the student's prompts, and not its own system_prompt")
            if list(ours.vocabulary) != list(theirs.vocabulary)[: ours.size]:
                raise UserError(
                    f"teacher: {cfg.teacher} gives its tokens other ids than {cfg.model} does. "
                    "Take two models with one tokenizer, or run sft.py on the teacher's replies"
                )
            ours.context = min(ours.context, theirs.context)

        made_with = [ours.identity, ours.context]
        self.data = Data(cfg, self.task, encode=encoder.problem, made_with=made_with)
        self.rewards = Rewards(cfg, self.task, self.data, default="")
        self.data.check_columns(self.rewards.columns_read)
        encoder.show(self.data.train)


def main(cfg: Config) -> dict[str, Any]:
    device = pick_device(cfg.device)
    init_distributed(device)
    setup = Setup(cfg)
    with Run(cfg, setup.data, judged_by=["teacher_kl"]) as run:
        student = loading.load_model(cfg, setup.task, device)
        teacher: Any = None
        if cfg.mode in ("train", "eval"):
            with loading.another_model(cfg, cfg.teacher, "teacher") as its_config:
                teacher = loading.load_named(its_config, setup.task, device)
        asked = setup.data.held_out
        return run.do(  # whichever of these `mode` asks for
            train=partial(train, cfg, setup, run, student, teacher),
            evaluate=partial(evaluate, cfg, setup, student, teacher),
            sample=partial(batching.answer_rows, cfg, student, setup.tokenizer, asked),
            save=partial(save_model, cfg, setup.tokenizer, student),
        )


if __name__ == "__main__":
    launch(main, Config)
