"""KTO: teach a language model from replies that are each marked good or bad, with no pairs.

Ethayarajh et al. 2024, "KTO: Model Alignment as Prospect Theoretic Optimization", arXiv 2402.01306.

The idea. lm_dpo.py compares two replies to one prompt. But a thumbs up or down comes alone. As in
DPO, a reply's log-ratio g says how much likelier training has made it. The metrics call g its gain.
With no rival to compare it with, compare it with z, the g of a reply that does not fit its prompt:

    g    = log p(reply) - log p_ref(reply)                  p_ref is the starting model
    z    = max(0, the mean g of mismatched replies)         held constant
    loss = desirable_weight   * (1 - sigmoid(beta * (g - z)))        for a good reply
           undesirable_weight * (1 - sigmoid(beta * (z - g)))        for a bad one

Why z? A model could raise every good reply by a cheap trick, such as liking their style whatever
the prompt is. That raises mismatched replies too, and so z, and earns nothing. Why a sigmoid with
no log? It flattens on both sides. So a reply that the model finds far too hard, which often has a
wrong label, stops pulling.

Two rows by hand, with beta = 0.5, z = 1 and both weights 1:

    label     g     beta * (g - z)     loss     d loss / d logp
    good      3          +1            0.27        -0.10
    bad       1           0            0.50        +0.125

The gradient is beta * loss * (1 - loss): it pushes a good reply up and a bad one down, and hardest
where g is near z. At the start every g is 0, and the loss is 0.5.

Run it:

    python kto.py configs/kto_char.yaml                     a tiny model; no download
    python kto.py model=ORG/NAME data=thumbs.jsonl          rows of prompt, completion and label

What to expect. `margin`, which is beta * (the mean g of good replies - that of bad ones), rises. If
one label is rarer, the paper raises its weight until weight * count is about the same for both.
Try equal weights too: at three good replies to one bad, they did better in docs/results.md.

Departures from the paper. z is a mean over the whole step, and not over a micro-batch, so that it
does not depend on the number of ranks. A pair is read as one good row and one bad row.

Read `kto_loss`, then `train`. Shapes: R rows in a step, B rows in a micro-batch.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plainloop import common
from plainloop.common import Example, Record, as_records, averages, gather, is_due
from plainloop.models import batching, lora, sharding
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, NonNegative, Positive
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.tokenizer import Tokenizer


@dataclass
class TrainConfig(common.LanguageKeys):
    """The keys that `train` reads: KTO's own, and those of the base class, in common.py."""

    lr: NonNegative = 1e-6  # the peak learning rate
    lr_with_lora = 1e-5  # the command line's default for it, if lora_rank is above 0
    rows_per_step: Count = 16  # the batch size, over all ranks
    # the higher it is, the sooner a reply counts as learned, and the less the model moves
    beta: Positive = 0.1
    desirable_weight: Positive = 1.0  # of a good reply's loss
    undesirable_weight: Positive = 1.0  # of a bad reply's


# --------------------------------------------------------------------------------------------------
# The loss


def kto_loss(
    logp: torch.Tensor,  # (B,) log p of each reply, summed over its tokens. It carries the gradient
    ref_logp: torch.Tensor,  # (B,) the same under the starting model
    is_good: torch.Tensor,  # (B,) its label
    z: float,  # the reference point
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> torch.Tensor:
    """Each row's loss: (B,). Average them."""
    gain = logp - ref_logp
    if_good = desirable_weight * (1 - torch.sigmoid(beta * (gain - z)))
    if_bad = undesirable_weight * (1 - torch.sigmoid(beta * (z - gain)))
    return torch.where(is_good, if_good, if_bad)


# --------------------------------------------------------------------------------------------------
# Training. A row is an Example with `prompt_ids`, one reply in `replies`, and the column "label".


@dataclass
class Setup:
    """What the model trains on, and what judges it."""

    tokenizer: Tokenizer
    rows: Sequence[Example]
    held_out: Sequence[Example]
    max_length: int  # the most tokens in a prompt and a reply together
    # If there is a reward to ask: (the model, its reference) -> (metrics of its new replies to the
    # held-out prompts, a pool of those replies for each prompt)
    judge: Callable[[LM, LM], tuple[Record, list[Any]]] | None = None


def train(cfg: TrainConfig, model: LM, setup: Setup, run: common.Run) -> None:
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)
    # The reference is the model at step 0, so copy it before a checkpoint is restored.
    reference = sharding.frozen_copy(model)

    def validate(step: int) -> None:
        """Score the held-out examples, and keep the weights if they are the best so far."""
        if cfg.eval_every > 0 and (setup.held_out or setup.judge) and not run.has_evaluated(step):
            run.log_evaluation(step, *evaluate(cfg, model, reference, setup))
            if step == run.best_step:
                run.save_weights("best", model)

    validate(0)  # the starting model, before a checkpoint replaces it
    done = run.restore(model, optimizer)  # 0, unless this run was stopped before
    if run.lacks_evaluation(cfg):  # it stopped between a step and its evaluation
        validate(done)
        run.save()

    for step in range(done + 1, cfg.steps + 1):
        lr = common.learning_rate(cfg, step)
        common.set_lr(optimizer, lr)
        lora.set_dropout(model, cfg.lora_dropout, common.dropout_seed(cfg.seed, step))

        # 1. Draw the step's batch. Every rank draws the same one.
        drawn = common.draw_rows(len(setup.rows), cfg.rows_per_step, cfg.seed, step)
        batch = [setup.rows[i] for i in drawn]

        # 2. All that needs no gradient: the reference's logp, and z.
        ref_logp = common.frozen_logprobs(cfg, reference, batch)[:, 0]  # (R,)
        mismatched_gains = gains(cfg, model, reference, mismatched(batch, setup.max_length))  # (R,)
        z = max(mismatched_gains.mean().item(), 0.0)
        run.lap("reference")  # a stopwatch, for the log

        # 3. The loss and its gradient, on this rank's share of the batch.
        mine = list(common.shard(len(batch)))
        records = accumulate_gradient(cfg, model, [batch[i] for i in mine], ref_logp[mine], z)

        # 4. Sum over the ranks, clip the gradient, and step. Clipping keeps one odd batch from
        # undoing the run. Skip the step if the gradient is inf or NaN, which would ruin the
        # weights, or if it is 0, when Adam's momentum alone would move them.
        if not model.is_sharded:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        grad_norm = common.clip_gradients(params, cfg.max_grad_norm)
        if math.isfinite(grad_norm) and grad_norm > 0:
            optimizer.step()
        optimizer.zero_grad()
        lora.set_dropout(model, 0.0)  # evaluation has none

        # 5. Log, evaluate, save, and perhaps stop.
        records = gather(records)
        metrics = {"loss": averages(records)["loss"], "z": z} | margins(cfg, records)
        metrics |= {"grad_norm": grad_norm, "lr": lr}
        run.log(step, metrics, [as_text(setup.tokenizer, batch[0])])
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
    cfg: TrainConfig, model: LM, rows: list[Example], ref_logp: Tensor, z: float
) -> list[Record]:
    """A micro-batch at a time, each adding to the gradient. Returns each row's log record."""
    records = []
    for places in batching.micro_batches(cfg, model, [row.sequences for row in rows]):
        batch = [rows[i] for i in places]
        logp = common.reply_logprobs(model, batch)[:, 0]  # (B,)
        before = ref_logp[places].to(logp)
        is_good = torch.tensor([row.columns["label"] for row in batch], device=logp.device)
        losses = kto_loss(
            logp, before, is_good, z, cfg.beta, cfg.desirable_weight, cfg.undesirable_weight
        )
        weights = losses.new_tensor([row.weight for row in batch])
        # Divide by the whole step's count, so the sum over micro-batches and ranks is the mean.
        loss = (losses * weights).sum() / cfg.rows_per_step
        loss.backward()
        records += as_records({"loss": losses, "gain": logp - before, "is_good": is_good})
        del logp, losses, loss  # free what is left of the graph before the next pass
    return records


def gains(cfg: TrainConfig, model: LM, reference: LM, rows: Sequence[Example]) -> Tensor:
    """g of every row, with no gradient: (rows,)."""
    logp = common.frozen_logprobs(cfg, model, rows)
    ref_logp = common.frozen_logprobs(cfg, reference, rows)
    return (logp - ref_logp).flatten()


def mismatched(rows: list[Example], max_length: int) -> list[Example]:
    """Each prompt, with the reply of the row before it."""
    others = []
    for i, row in enumerate(rows):
        [reply] = rows[i - 1].replies
        [mask] = rows[i - 1].masks
        room = max_length - len(row.prompt_ids)
        others.append(Example(row.prompt_ids, [reply[:room]], loss_masks=[mask[:room]]))
    return others


def as_text(tokenizer: Tokenizer, row: Example) -> Record:
    """A row as the model saw it: after the chat template and any cut."""
    prompt, reply = map(tokenizer.decode, row.sequences)
    return {"prompt": prompt, "completion": reply, "is_good": row.columns["label"]}


def margins(cfg: TrainConfig, records: list[Record]) -> Record:
    """The mean gain of the good replies and of the bad, and beta times their difference."""
    names = {True: "good_gain", False: "bad_gain"}
    means = averages([{names[one["is_good"]]: one["gain"]} for one in records])
    if len(means) < 2:  # with rows of one label, there is nothing to compare
        return means
    return {"margin": cfg.beta * (means["good_gain"] - means["bad_gain"])} | means


def margin_error(cfg: TrainConfig, records: list[Record], means: Record) -> Record:
    """The margin's standard error. The rows of one prompt pull it together."""
    good = sum(one["is_good"] for one in records)
    pulls: dict[str, float] = defaultdict(float)
    for one in records:
        if one["is_good"]:
            pulls[one["prompt"]] += (one["gain"] - means["good_gain"]) / good
        else:
            pulls[one["prompt"]] -= (one["gain"] - means["bad_gain"]) / (len(records) - good)
    if "margin" not in means or len(pulls) < 2:
        return {}
    return {"margin_se": cfg.beta * common.error_of(list(pulls.values()))}


def evaluate(
    cfg: TrainConfig, model: LM, reference: LM, setup: Setup
) -> tuple[Record, list[Record]]:
    """Have the held-out good replies gained on the bad? Returns (metrics, samples)."""
    rows = setup.held_out
    records = [as_text(setup.tokenizer, row) for row in rows]
    for one, gain in zip(records, gains(cfg, model, reference, rows).tolist(), strict=True):
        one["gain"] = gain
    metrics = margins(cfg, records)
    metrics |= margin_error(cfg, records, metrics)
    if setup.judge is None:
        return metrics, records
    judged, pools = setup.judge(model, reference)  # there is a reward to ask about new replies
    return judged | metrics, [reply for pool in pools for reply in pool]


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

from plainloop.inputs.dpo_pairs import unpaired
from plainloop.inputs.examples import examples_of
from plainloop.inputs.pair_layouts import kto_layout
from plainloop.inputs.preferences import weighted_examples
from plainloop.models.devices import pick_device
from plainloop.plumbing.launch import launch
from plainloop.plumbing.pairs import PairConfig, PairJob
from plainloop.plumbing.verdict import Score


@dataclass
class Config(TrainConfig, PairConfig):
    """Every key. `--help` lists them, with those for the model, the dataset and the run folder."""

    def __post_init__(self) -> None:
        if self.rows_per_step < 2:
            raise UserError("rows_per_step must be 2 or more: z needs another row's reply")


def main(cfg: Config) -> Record:
    device = pick_device(cfg.device)
    init_distributed(device)
    job = PairJob(cfg, device)
    margin = Score("margin", field="gain", between="is_good", scale=cfg.beta)
    job.scores = [Score("quality", field="reward"), margin]
    if cfg.mode == "export":
        return job.export(job.trained_model())

    job.read_preferences(kto_layout)
    if cfg.mode == "sample":
        return job.show(job.answer(job.trained_model()))
    if cfg.mode == "eval":
        model = job.trained_model()
        reference = job.starting_model()
        held_out = examples_of(unpaired(job.held_out_pairs(reference)))
        setup = Setup(job.tokenizer, [], held_out, job.encoder.limit, job.judge())
        return job.report_on(model, *evaluate(cfg, model, reference, setup))

    with job.training():
        model = job.starting_model()
        rows = weighted_examples(unpaired(job.training_pairs(model)))
        held_out = examples_of(unpaired(job.held_out_pairs(model)))
        setup = Setup(job.tokenizer, rows, held_out, job.encoder.limit, job.judge())
        run = job.start_run(model, len(rows), cfg.rows_per_step)
        train(cfg, model, setup, run)
        return run.finish(model)


if __name__ == "__main__":
    launch(main, Config)
