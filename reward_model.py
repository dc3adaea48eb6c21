"""A reward model: learn to score any reply, from pairs of a better and a worse one.

Bradley and Terry 1952, as used by Ouyang et al. 2022, "InstructGPT", arXiv 2203.02155.

The idea. People are poor at scoring a reply, but good at saying which of two is better. Suppose
that every reply has a hidden score r, and that a judge prefers one reply with probability
sigmoid(r(one) - r(other)). Then make the judge's actual choices likely:

    r    = w . (the language model's hidden state at the reply's last token)
    loss = mean over pairs of  -log sigmoid(r(chosen) - r(rejected))

Only the last token has read the whole reply. w is a new layer, `score`, that takes the place of the
model's head. It is trained with the model, or with its LoRA adapter.

One pair, by hand:

    r(chosen) = 1.5    r(rejected) = 0.5    the chosen is better with probability sigmoid(1) = 0.73

    loss                   = -log 0.73   =  0.31
    d loss / d r(chosen)   = -(1 - 0.73) = -0.27
    d loss / d r(rejected) = +(1 - 0.73) = +0.27

Adding 100 to every score would change nothing. So a score means nothing by itself, and scores can
be compared only between replies to one prompt. That is just how grpo.py uses them. lm_dpo.py has
this same loss, with a reward that the policy itself implies.

Run it:

    python reward_model.py configs/reward_model_char.yaml         a tiny model; no download
    python reward_model.py model=ORG/NAME data=pairs.jsonl        a real model on your preferences
    python grpo.py model=ORG/NAME data=prompts.jsonl "rewards={RUN/final: 1}" beta=0.05

What to expect. The loss starts at ln 2 = 0.693. Watch the held-out `preference_accuracy`. A reward
model is right only near the replies that it has seen, and a policy that chases it too far finds its
flaws (Gao et al. 2022, arXiv 2210.10760). So give grpo.py a KL term.

Departures from the paper. It trains on all pairs among several replies at once. We take one pair.

Read `reward_loss`, then `train`. Shapes: B pairs in a micro-batch.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from plainloop import common
from plainloop.common import Record, as_records, averages, gather
from plainloop.inputs.batching import answer_rows, my_batches
from plainloop.inputs.cache import Table
from plainloop.inputs.classifier import last_token_scores, score_replies
from plainloop.inputs.preferences import PAIR_FILES, PairKeys, Preferences, own_replies, weights_of
from plainloop.inputs.row import Row
from plainloop.models import loading
from plainloop.models.decoder import LM
from plainloop.models.devices import pick_device
from plainloop.models.key_types import Count, NonNegative
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.saving import save_model
from plainloop.plumbing.launch import launch
from plainloop.plumbing.run import Run


@dataclass
class Config(PairKeys, loading.TuningKeys, loading.LMConfig):
    """A reward model's own keys. `--help` lists them with all the others."""

    pairs_per_step: Count = 16  # over all ranks
    center_weight: NonNegative = 0.0  # how hard to pull the sum of a pair's scores towards 0

    usual_rates = (1e-5, 1e-4)  # the default lr for a real model: all weights, and LoRA
    gives_scores = True

    def __post_init__(self) -> None:
        if self.shard:
            raise UserError("shard=true cannot split a reward model. Use LoRA to save memory")


# --------------------------------------------------------------------------------------------------
# The loss


def reward_loss(
    scores: torch.Tensor,  # (B, 2) of the chosen and the rejected reply. They carry the gradient
    center_weight: float = 0.0,
) -> torch.Tensor:
    """Each pair's loss: (B,). Average them."""
    chosen, rejected = scores.unbind(dim=1)
    # The first term sees only a difference, so all scores are free to drift together. That matters
    # only if you add this reward to another. The second term holds them near 0.
    return -F.logsigmoid(chosen - rejected) + center_weight * (chosen + rejected) ** 2


# --------------------------------------------------------------------------------------------------
# Training. A pair is a Row with `prompt_ids` and two `replies`: the chosen, then the rejected.


def train(cfg: Config, setup: Preferences, run: Run, model: LM, rows: Table) -> None:
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)
    all_weights = weights_of(rows)  # all 1, unless the pairs bring their own

    for step in run.steps(model, optimizer, len(rows), cfg.pairs_per_step):
        # 1. Draw the step's pairs. Every rank draws the same ones.
        drawn = common.draw_rows(len(rows), cfg.pairs_per_step, cfg.seed, step)
        pairs = [rows[i] for i in drawn]
        weights = all_weights[drawn]

        # 2. The loss and its gradient, on this rank's share of them.
        records = accumulate_gradient(cfg, setup, model, pairs, weights)

        # 3. Sum over the ranks, cap the gradient's norm, and step.
        sync_gradients(params)
        grad_norm = torch.nn.utils.clip_grad_norm_(params, cfg.max_grad_norm)
        if run.allows_update(grad_norm):
            optimizer.step()
        optimizer.zero_grad()

        # 4. Log, and evaluate and save if it is time to.
        run.end_step(averages(gather(records)), [setup.as_text(pairs[0])])


@retried_if_out_of_memory
def accumulate_gradient(
    cfg: Config, setup: Preferences, model: LM, pairs: list[Row], weights: torch.Tensor
) -> list[Record]:
    """A micro-batch at a time, each adding to the gradient. Returns each pair's log record."""
    records = []
    for batch in my_batches(cfg, model, pairs):
        losses, measured = pair_losses(cfg, setup, model, [pairs[i] for i in batch])
        # Dividing by the whole step's count makes the sum over micro-batches and ranks the mean.
        loss = (losses * weights[batch].to(losses)).sum() / cfg.pairs_per_step
        loss.backward()
        records += measured
        del losses, loss  # free what is left of the graph before the next pass
    return records


def pair_losses(
    cfg: Config, setup: Preferences, model: LM, pairs: list[Row]
) -> tuple[torch.Tensor, list[Record]]:
    """Each pair's loss (B,), and its record for the log."""
    scores = last_token_scores(model, setup.encoder.tokenizer.pad_id, pairs)  # (B, 2)
    losses = reward_loss(scores, cfg.center_weight)
    margins = scores[:, 0] - scores[:, 1]
    columns = {
        "preference_accuracy": (margins.sign() + 1) / 2,  # a tie, as before training, counts as 0.5
        "loss": losses,
        "margin": margins,
        "chosen_score": scores[:, 0],
        "rejected_score": scores[:, 1],
    }
    return losses, as_records(columns)


def evaluate(
    cfg: Config, setup: Preferences, model: LM, rows: Table
) -> tuple[Record, list[Record]]:
    """Does it rank the held-out pairs as their labels do? Returns (metrics, each pair's)."""
    return setup.ranking(rows, score_my_pairs(cfg, setup, model, rows))


@retried_if_out_of_memory
@torch.no_grad()
def score_my_pairs(cfg: Config, setup: Preferences, model: LM, rows: Table) -> list[Record]:
    records = []
    for batch in my_batches(cfg, model, rows):
        _, measured = pair_losses(cfg, setup, model, [rows[i] for i in batch])
        records += measured
    return records


def sample(cfg: Config, setup: Preferences, model: LM, writer: Any) -> list[Record]:
    """mode=sample: the scores of each row's own replies. The starting model writes any it lacks."""
    lacking = [row for row in setup.data.held_out if not own_replies(row)]
    written = iter(answer_rows(cfg, writer, setup.encoder.tokenizer, lacking))
    records = []
    for row in setup.data.held_out:
        replies = own_replies(row) or [next(written)["completion"]]
        scores = score_replies(setup.encoder, model, [row] * len(replies), replies)
        records.append({"prompt": row["prompt"], "replies": replies, "scores": scores})
    return records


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
    setup = Preferences(cfg)
    task = setup.encoder.task
    with Run(cfg, setup.data, judged_by=["loss"], files=[*PAIR_FILES.values()]) as run:
        # Where rows are only prompts, the starting model writes the replies.
        model = writer = loading.load_model(cfg, task, device)
        if cfg.mode != "train" and not all(map(own_replies, setup.data.held_out)):
            writer = loading.starting_model(cfg, task, device)
        training = setup.pairs("training", writer)
        held_out = setup.pairs("held-out", writer)
        return run.do(  # whichever of these `mode` asks for
            train=partial(train, cfg, setup, run, model, training),
            evaluate=partial(evaluate, cfg, setup, model, held_out),
            sample=partial(sample, cfg, setup, model, writer),
            save=partial(save_model, cfg, setup.encoder.tokenizer, model),
        )


if __name__ == "__main__":
    launch(main, Config)
