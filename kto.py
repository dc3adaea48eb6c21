"""KTO: teach a language model from replies that are each marked good or bad, with no pairs.

Ethayarajh et al. 2024, "KTO: Model Alignment as Prospect Theoretic Optimization", arXiv 2402.01306.

The idea. lm_dpo.py compares two replies to one prompt. But a thumbs up or down comes alone. As in
DPO, a reply's "gain" g is how much likelier training has made it. With no rival to compare that
with, compare it with z, the gain of a reply that has nothing to do with its prompt:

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

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plainloop import common
from plainloop.common import Record, as_records, averages, gather, standard_errors
from plainloop.inputs.batching import all_logprobs, my_batches, reply_logprobs
from plainloop.inputs.cache import Table
from plainloop.inputs.dpo_pairs import unpaired
from plainloop.inputs.pair_layouts import kto_layout
from plainloop.inputs.preferences import PAIR_FILES, PairKeys, Preferences, weights_of
from plainloop.inputs.row import Row
from plainloop.models import loading
from plainloop.models.decoder import LM
from plainloop.models.devices import pick_device
from plainloop.models.key_types import Count, Positive
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.saving import save_model
from plainloop.plumbing.launch import launch
from plainloop.plumbing.run import Run


@dataclass
class Config(PairKeys, loading.TuningKeys, loading.LMConfig):
    """KTO's own keys. `--help` lists them with those for the model, the data and the run folder."""

    rows_per_step: Count = 16  # over all ranks
    # the higher it is, the sooner a reply counts as learned, and the less the model moves
    beta: Positive = 0.1
    desirable_weight: Positive = 1.0  # of a good reply's loss
    undesirable_weight: Positive = 1.0  # of a bad reply's

    usual_rates = (1e-6, 1e-5)  # the default lr for a real model: all weights, and LoRA

    def __post_init__(self) -> None:
        if self.rows_per_step < 2:
            raise UserError("rows_per_step must be 2 or more: z needs another row's reply")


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
# Training. A Row has `prompt_ids`, one reply in `replies`, and the column "is_good".


def train(cfg: Config, setup: Preferences, run: Run, model: LM, reference: LM, rows: Table) -> None:
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)
    all_weights = weights_of(rows)  # all 1, unless the rows bring their own

    for step in run.steps(model, optimizer, len(rows), cfg.rows_per_step):
        # 1. Draw the step's rows. Every rank draws the same ones.
        numbers = common.draw_rows(len(rows), cfg.rows_per_step, cfg.seed, step)
        drawn = [rows[i] for i in numbers]
        weights = all_weights[numbers]  # (R,)

        # 2. All that needs no gradient: the reference's logp, and z.
        ref_logp = all_logprobs(cfg, reference, drawn)[:, 0]  # (R,)
        mismatched_gains = gains(cfg, model, reference, mismatched(setup, drawn))  # (R,)
        z = max(mismatched_gains.mean().item(), 0.0)
        run.lap("reference")  # a stopwatch, for the log

        # 3. The loss and its gradient, on this rank's share of the rows.
        records = accumulate_gradient(cfg, model, drawn, weights, ref_logp, z)

        # 4. Sum over the ranks, cap the gradient's norm, and step.
        if not cfg.shard:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        grad_norm = torch.nn.utils.clip_grad_norm_(params, cfg.max_grad_norm)
        if run.allows_update(grad_norm):
            optimizer.step()
        optimizer.zero_grad()

        # 5. Log, and evaluate and save if it is time to.
        records = gather(records)
        metrics = {"loss": averages(records)["loss"], "z": z} | margins(cfg, records)
        run.end_step(metrics, [as_text(setup, drawn[0])])


@retried_if_out_of_memory
def accumulate_gradient(
    cfg: Config, model: LM, rows: list[Row], weights: Tensor, ref_logp: Tensor, z: float
) -> list[Record]:
    """A micro-batch at a time, each adding to the gradient. Returns each row's log record."""
    is_good = torch.tensor([row["label"] for row in rows])  # (R,)
    records = []
    for batch in my_batches(cfg, model, rows):
        logp = reply_logprobs(model, [rows[i] for i in batch])[:, 0]  # (B,)
        before = ref_logp[batch].to(logp)
        labels = is_good[batch].to(logp.device)
        losses = kto_loss(
            logp, before, labels, z, cfg.beta, cfg.desirable_weight, cfg.undesirable_weight
        )
        # Divide by the whole step's count, so the sum over micro-batches and ranks is the mean.
        loss = (losses * weights[batch].to(losses)).sum() / cfg.rows_per_step
        loss.backward()
        records += as_records({"loss": losses, "gain": logp - before, "is_good": labels})
        del logp, losses, loss  # free what is left of the graph before the next pass
    return records


def gains(cfg: Config, model: LM, reference: LM, rows: Sequence[Row]) -> Tensor:
    """g of every row, with no gradient: (rows,)."""
    return (all_logprobs(cfg, model, rows) - all_logprobs(cfg, reference, rows)).flatten()


def mismatched(setup: Preferences, rows: list[Row]) -> list[Row]:
    """Each prompt, with the reply of the row before it."""
    others = [copy.copy(row) for row in rows]
    for i, row in enumerate(others):
        [reply] = rows[i - 1].replies
        row.replies = [reply[: setup.encoder.limit - len(row.prompt_ids)]]
    return others


def as_text(setup: Preferences, row: Row) -> Record:
    """A row as the model saw it: after the chat template and any cut."""
    prompt, reply = map(setup.encoder.tokenizer.decode, [row.prompt_ids, *row.replies])
    return {"prompt": prompt, "completion": reply, "is_good": row["label"]}


def margins(cfg: Config, records: list[Record]) -> Record:
    """The mean gain of the good replies and of the bad, and beta times their difference."""
    names = {True: "good_gain", False: "bad_gain"}
    means = averages([{names[one["is_good"]]: one["gain"]} for one in records])
    lead = means.get("good_gain", 0) - means.get("bad_gain", 0)
    return {"margin": cfg.beta * lead} | means


def evaluate(
    cfg: Config, setup: Preferences, model: LM, reference: LM, rows: Table
) -> tuple[Record, list[Record]]:
    """Have the held-out good replies gained on the bad? Returns (metrics, samples)."""
    records = [as_text(setup, row) for row in rows]
    good_share = sum(one["is_good"] for one in records) / max(len(records), 1)
    for one, gain in zip(records, gains(cfg, model, reference, rows).tolist(), strict=True):
        # The mean of these is the margin, and their spread says how noisy it is.
        share = good_share if one["is_good"] else good_share - 1
        one.update(gain=gain, margin=cfg.beta * gain / share)
    metrics = margins(cfg, records) | standard_errors(records, 1, ["margin"])
    if not setup.prompts:
        return metrics, records
    judged, samples = setup.judge(model, reference)  # there is a reward to ask about new replies
    return judged | metrics, samples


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


def main(cfg: Config) -> dict[str, Any]:
    device = pick_device(cfg.device)
    init_distributed(device)
    setup = Preferences(cfg, kto_layout)
    with Run(cfg, setup.data, ["quality", "margin"], files=[*PAIR_FILES.values()]) as run:
        model = loading.load_model(cfg, setup.encoder.task, device)
        reference = loading.load_reference(cfg, setup.encoder.task, model)
        training = unpaired(setup.pairs("training", reference))
        held_out = unpaired(setup.pairs("held-out", reference))
        return run.do(  # whichever of these `mode` asks for
            train=partial(train, cfg, setup, run, model, reference, training),
            evaluate=partial(evaluate, cfg, setup, model, reference, held_out),
            sample=partial(setup.sample, model),
            save=partial(save_model, cfg, setup.encoder.tokenizer, model),
        )


if __name__ == "__main__":
    launch(main, Config)
