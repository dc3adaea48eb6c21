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
Where there are several end tokens, we count them as one: see `grade`.

Read `distill_loss`, then `train`. Shapes: B rows in a micro-batch, T tokens.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plainloop import common
from plainloop.common import Example, Record, averages, gather, is_due, standard_errors
from plainloop.models import batching, lora
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, NonNegative, Sampling, Shaping, Share, Weights
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.rows import pad
from plainloop.models.sampler import Completion
from plainloop.models.tokenizer import Tokenizer


@dataclass
class TrainConfig(common.LanguageKeys):
    """The keys that `train` reads: this script's own, and those of the base class, in common.py."""

    lr: NonNegative = 1e-5  # the peak learning rate
    lr_with_lora = 1e-4  # the command line's default for it, if lora_rank is above 0
    prompts_per_step: Count = 16  # over all ranks
    group_size: Count = 1  # completions of each prompt
    eval_samples: Sampling[Count] = 1  # completions of each held-out prompt
    max_new_tokens: Shaping[Sampling[Count]] = 256  # the length cap of a completion
    # of both models; 0 is greedy, for eval and sample only
    temperature: Sampling[NonNegative] = 1.0
    # sample only from the likeliest tokens that hold this much probability
    top_p: Sampling[Share] = 1.0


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


@dataclass
class Setup:
    """The prompts, and a reward if there is one. It is only measured, and never trained on."""

    tokenizer: Tokenizer
    prompts: Sequence[Example]
    held_out: Sequence[Example]
    reward: common.Reward | None = None
    teacher_ends: Sequence[int] = ()  # the teacher's end tokens. The student must stop at them too


def train(cfg: TrainConfig, student: LM, teacher: LM, setup: Setup, run: common.Run) -> None:
    params = [p for p in student.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, student)

    def validate(step: int) -> None:
        """Score the held-out examples, and keep the weights if they are the best so far."""
        if cfg.eval_every > 0 and setup.held_out and not run.has_evaluated(step):
            run.log_evaluation(step, *evaluate(cfg, student, teacher, setup))
            if step == run.best_step:
                run.save_weights("best", student)

    validate(0)  # the starting model, before a checkpoint replaces it
    done = run.restore(student, optimizer)  # 0, unless this run was stopped before
    if run.lacks_evaluation(cfg):  # it stopped between a step and its evaluation
        validate(done)
        run.save()

    for step in range(done + 1, cfg.steps + 1):
        lr = common.learning_rate(cfg, step)
        common.set_lr(optimizer, lr)
        lora.set_dropout(student, cfg.lora_dropout, common.dropout_seed(cfg.seed, step))

        # 1. The student writes. This rank has its own completions, and every rank's records.
        drawn = common.draw_rows(len(setup.prompts), cfg.prompts_per_step, cfg.seed, step)
        prompts = [setup.prompts[i] for i in drawn]
        completions, records = rollouts(
            cfg, student, setup, prompts, cfg.group_size, ("tokens", step), steps_done=step - 1
        )
        count = sum(record["tokens"] for record in records)
        run.lap("generate")  # a stopwatch, for the log

        # 2. The teacher grades every token. Then the loss and its gradient.
        teacher_logp = grade(cfg, student, teacher, setup, completions)
        totals = accumulate_gradient(cfg, student, completions, teacher_logp, count)

        # 3. Sum over the ranks, clip the gradient, and step. Clipping keeps one odd batch from
        # undoing the run. Skip the step if the gradient is inf or NaN, which would ruin the
        # weights, or if it is 0, when Adam's momentum alone would move them.
        if not student.is_sharded:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        grad_norm = common.clip_gradients(params, cfg.max_grad_norm)
        if math.isfinite(grad_norm) and grad_norm > 0:
            optimizer.step()
        optimizer.zero_grad()
        lora.set_dropout(student, 0.0)  # evaluation has none

        # 4. Log, evaluate, save, and perhaps stop.
        total_loss, total_kl = torch.tensor(gather(totals)).sum(dim=0).tolist()
        metrics = {"loss": total_loss, "teacher_kl": total_kl} | averages(records)
        run.log(step, metrics | {"grad_norm": grad_norm, "lr": lr}, records)
        if is_due(step, cfg.eval_every, cfg.steps):
            validate(step)
        must_stop = run.must_stop()  # after Ctrl-C, or if training has diverged
        is_best = step == run.best_step  # a checkpoint must know which step best/ holds
        if must_stop or is_best or is_due(step, cfg.save_every, cfg.steps):
            run.save()
        if must_stop:
            break


@retried_if_out_of_memory
def accumulate_gradient(
    cfg: TrainConfig, student: LM, completions: list[Completion], teacher_logp: Tensor, count: int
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


def grade(
    cfg: TrainConfig, student: LM, teacher: LM, setup: Setup, completions: list[Completion]
) -> Tensor:
    """The teacher's log p of each token that the student wrote: (completions, T)."""
    # A head may have spare rows past its last token, and the student's may have more of them.
    last = teacher.vocab_size - 1
    known = [replace(one, ids=[min(token, last) for token in one.ids]) for one in completions]
    logp = batching.scored_by(cfg, teacher, known, cfg.temperature or 1)

    # A base model may end with <|endoftext|> where its teacher would write <|im_end|>. Graded by
    # its spelling, every end would be punished, and the student would learn never to stop. So the
    # teacher says how likely it is to end at all, and the student shares that among its end tokens.
    # An end's advantage is then log p_teacher(any end) - log p_student(any end).
    ends = setup.tokenizer.eos_ids
    all_ends = sorted({*ends, *setup.teacher_ends})
    if len(all_ends) > 1:
        rows = [i for i, one in enumerate(completions) if one.ids[-1] in ends]
        by_teacher = last_logprobs(cfg, teacher, [known[i] for i in rows], all_ends)
        by_student = last_logprobs(cfg, student, [completions[i] for i in rows], ends)
        to_end = by_teacher.logsumexp(dim=1)  # log p_teacher(any end)
        shares = by_student.log_softmax(dim=1)  # log p_student(this end, given that it ends)
        for n, i in enumerate(rows):
            ids = completions[i].ids
            its_end = ends.index(ids[-1])
            logp[i, len(ids) - 1] = to_end[n] + shares[n, its_end]
    return logp


def last_logprobs(
    cfg: TrainConfig, model: LM, completions: list[Completion], tokens: list[int]
) -> Tensor:
    """log p of each of `tokens` in place of a completion's last: (completions, tokens)."""
    endings = []
    for one in completions:
        before = [*one.prompt, *one.ids[:-1]]  # a prompt that rows share is computed once
        endings += [replace(one, prompt=before, ids=[token]) for token in tokens]
    logp = batching.scored_by(cfg, model, endings, cfg.temperature or 1)
    return logp.view(len(completions), len(tokens))


def rollouts(
    cfg: TrainConfig,
    student: LM,
    setup: Setup,
    prompts: Sequence[Example],
    G: int,  # completions of each prompt
    stream: tuple[str, int],  # with the seed and a row's number, it decides that row's tokens
    steps_done: int = 0,  # the reward is told this
) -> tuple[list[Completion], list[Record]]:
    """This rank's completions, and the records of all ranks'. Row i is of prompt i // G."""
    my_rows = common.shard(len(prompts) * G, together=G)  # a rank gets whole groups
    mine = {i: prompts[i // G] for i in my_rows}
    write = common.writer(
        student, setup.tokenizer, cfg.max_new_tokens, temperature=cfg.temperature, top_p=cfg.top_p
    )
    completions = list(common.sample(cfg, student, write, mine, stream).values())
    asked = list(mine.values())
    scores: list[Record] = [{} for _ in asked]
    if setup.reward:
        scores = setup.reward(asked, completions, [i // G for i in mine], steps_done)
    return completions, gather(list(map(common.as_record, asked, completions, scores)))


def evaluate(
    cfg: TrainConfig, student: LM, teacher: LM, setup: Setup
) -> tuple[Record, list[Record]]:
    """The reverse KL on held-out prompts, always with the same random numbers."""
    completions, records = rollouts(
        cfg, student, setup, setup.held_out, cfg.eval_samples, ("tokens", 0)
    )
    logp = batching.scored_by(cfg, student, completions, cfg.temperature or 1)
    teacher_logp = grade(cfg, student, teacher, setup, completions)
    sums = gather((logp - teacher_logp).sum(dim=1).tolist())  # padding holds 0
    for record, total in zip(records, sums, strict=True):
        record["teacher_kl"] = total / record["tokens"]

    tokens = sum(record["tokens"] for record in records)
    errors = standard_errors(records, cfg.eval_samples, ["reward", "accuracy"])
    metrics = averages(records) | errors
    del metrics["teacher_kl"]  # that of the report is a mean over tokens, and not over rows
    kl = sum(sums) / tokens
    pulls = [(one["teacher_kl"] - kl) * one["tokens"] / tokens for one in records]
    if len(setup.held_out) > 1:
        by_prompt = common.batches(pulls, cfg.eval_samples)
        metrics["teacher_kl_se"] = common.error_of(list(map(sum, by_prompt)))
    return {"teacher_kl": kl} | metrics, records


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


# ==================================================================================================
# The command line. All above this line needs only common.py and models/. To paste this script into
# your own project, take that part and write another `main`: see docs/python.md.

from plainloop.inputs.dataset import Reader
from plainloop.inputs.examples import examples_of
from plainloop.models.devices import pick_device
from plainloop.models.loading import TuningKeys
from plainloop.plumbing.language import LanguageJob, LMConfig
from plainloop.plumbing.launch import launch
from plainloop.plumbing.teacher import (
    check_teacher,
    load_teacher,
    stop_as_trained,
    teacher_fingerprints,
)
from plainloop.plumbing.verdict import Score


@dataclass
class Config(TrainConfig, TuningKeys, LMConfig):
    """Every key. `--help` lists them, with those for the model, the dataset and the run folder."""

    # the model to learn from, named as `model` is; its tokens must have the student's ids
    teacher: Weights = ""

    def __post_init__(self) -> None:
        if self.mode == "train" and self.temperature == 0:
            raise UserError("temperature must be above 0 to train: the loss is a mean over samples")

    def starting_weights(self) -> dict[str, Any]:
        """A run is held to its teacher's weights too."""
        return super().starting_weights() | teacher_fingerprints(self, self.teacher)


def main(cfg: Config) -> Record:
    device = pick_device(cfg.device)
    init_distributed(device)
    job = LanguageJob(cfg, device)
    job.scores = [Score("teacher_kl", weight="tokens")]
    stop_as_trained(job)
    if cfg.mode == "export":
        return job.export(job.trained_model())

    teacher_ends = [] if cfg.mode == "sample" else check_teacher(job, cfg.teacher)
    tokenizer = job.tokenizer
    made_with = [tokenizer.identity, tokenizer.context]
    data = job.read(Reader(job.task, encode=job.encoder.problem, made_with=made_with))
    rewards = job.rewards(default="")
    data.check_columns(rewards.columns_read)
    prompts = examples_of(data.train)
    setup = Setup(tokenizer, prompts, examples_of(data.held_out), rewards, teacher_ends)
    if cfg.mode == "sample":
        student = job.trained_model()
        write = common.writer(
            student, tokenizer, cfg.max_new_tokens, temperature=cfg.temperature, top_p=cfg.top_p
        )
        return job.show(common.answer(cfg, student, write, setup.held_out))
    if cfg.mode == "eval":
        student = job.trained_model()
        return job.report(*evaluate(cfg, student, load_teacher(job, cfg.teacher), setup))

    job.show_first_row(data.train)
    with job.training():
        student = job.starting_model()
        teacher = load_teacher(job, cfg.teacher)
        run = job.start_run(student, len(setup.prompts), cfg.prompts_per_step)
        train(cfg, student, teacher, setup, run)
        return run.finish(student)


if __name__ == "__main__":
    launch(main, Config)
