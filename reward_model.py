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

Read `reward_loss`, `reply_scores` and `train`. Shapes: B pairs in a micro-batch, D hidden width.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from plainloop import common
from plainloop.common import Example, Record, as_records, averages, gather, is_due, standard_errors
from plainloop.models import batching, lora
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, NonNegative
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.saving import network
from plainloop.models.tokenizer import Tokenizer


@dataclass
class TrainConfig(common.LanguageKeys):
    """The keys that `train` reads: this script's own, and those of the base class, in common.py."""

    lr: NonNegative = 1e-5  # the peak learning rate
    lr_with_lora = 1e-4  # the command line's default for it, if lora_rank is above 0
    pairs_per_step: Count = 16  # the batch size, over all ranks
    center_weight: NonNegative = 0.0  # how hard to pull the sum of a pair's scores towards 0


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


def reply_scores(model: LM, pairs: list[Example], pad_id: int) -> Tensor:
    """r of the chosen and of the rejected reply: (B, 2)."""
    sequences = [pair.sequences for pair in pairs]
    hidden = batching.last_hidden_states(model, sequences, pad_id)  # (B, 2, D)
    # The head is a linear layer from D numbers to one, with no bias, since a bias would cancel in
    # the loss. `load_model(with_score=True)` adds it. A new one starts at 0, so all replies tie.
    head: nn.Linear = network(model).score
    return head(hidden.float())[..., 0]


# --------------------------------------------------------------------------------------------------
# Training. A pair is an Example with `prompt_ids` and two `replies`: the chosen, then the rejected.


def train(
    cfg: TrainConfig,
    model: LM,
    tokenizer: Tokenizer,
    pairs: Sequence[Example],
    held_out: Sequence[Example],
    run: common.Run,
) -> None:
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)

    def validate(step: int) -> None:
        """Score the held-out examples, and keep the weights if they are the best so far."""
        if cfg.eval_every > 0 and held_out and not run.has_evaluated(step):
            run.log_evaluation(step, *evaluate(cfg, model, tokenizer, held_out))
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
        drawn = common.draw_rows(len(pairs), cfg.pairs_per_step, cfg.seed, step)
        batch = [pairs[i] for i in drawn]

        # 2. The loss and its gradient, on this rank's share of it.
        records = accumulate_gradient(cfg, model, common.my_share(batch), tokenizer.pad_id)

        # 3. Sum over the ranks, clip the gradient, and step. Clipping keeps one odd batch from
        # undoing the run. Skip the step if the gradient is inf or NaN, which would ruin the
        # weights, or if it is 0, when Adam's momentum alone would move them.
        sync_gradients(params)
        grad_norm = common.clip_gradients(params, cfg.max_grad_norm)
        if math.isfinite(grad_norm) and grad_norm > 0:
            optimizer.step()
        optimizer.zero_grad()
        lora.set_dropout(model, 0.0)  # evaluation has none

        # 4. Log, evaluate, save, and perhaps stop.
        metrics = averages(gather(records)) | {"grad_norm": grad_norm, "lr": lr}
        run.log(step, metrics, [common.pair_as_text(tokenizer, batch[0])])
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
    cfg: TrainConfig, model: LM, pairs: list[Example], pad_id: int
) -> list[Record]:
    """A micro-batch at a time, each adding to the gradient. Returns each pair's log record."""
    records = []
    for places in batching.micro_batches(cfg, model, [pair.sequences for pair in pairs]):
        batch = [pairs[i] for i in places]
        losses, measured = pair_losses(cfg, model, batch, pad_id)
        weights = losses.new_tensor([pair.weight for pair in batch])
        # Dividing by the whole step's count makes the sum over micro-batches and ranks the mean.
        loss = (losses * weights).sum() / cfg.pairs_per_step
        loss.backward()
        records += measured
        del losses, loss  # free what is left of the graph before the next pass
    return records


def pair_losses(
    cfg: TrainConfig, model: LM, pairs: list[Example], pad_id: int
) -> tuple[Tensor, list[Record]]:
    """Each pair's loss (B,), and its record for the log."""
    scores = reply_scores(model, pairs, pad_id)  # (B, 2)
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
    cfg: TrainConfig, model: LM, tokenizer: Tokenizer, pairs: Sequence[Example]
) -> tuple[Record, list[Record]]:
    """Does it rank the held-out pairs as their labels do? Returns (metrics, each pair's)."""
    records = gather(score_pairs(cfg, model, common.my_share(pairs), tokenizer.pad_id))
    texts = [common.pair_as_text(tokenizer, pair) for pair in pairs]
    ranked = [text | record for text, record in zip(texts, records, strict=True)]
    return averages(ranked) | standard_errors(ranked, None, ["preference_accuracy"]), ranked


@retried_if_out_of_memory
@torch.no_grad()
def score_pairs(cfg: TrainConfig, model: LM, pairs: list[Example], pad_id: int) -> list[Record]:
    records = []
    for places in batching.micro_batches(cfg, model, [pair.sequences for pair in pairs]):
        _, measured = pair_losses(cfg, model, [pairs[i] for i in places], pad_id)
        records += measured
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


# ==================================================================================================
# The command line. All above this line needs only common.py and models/. To paste this script into
# your own project, take that part and write another `main`: see docs/python.md.

from plainloop.inputs.classifier import score_replies
from plainloop.inputs.examples import examples_of
from plainloop.inputs.preferences import own_replies, weighted_examples
from plainloop.inputs.row import Row
from plainloop.models.devices import pick_device
from plainloop.plumbing.launch import launch
from plainloop.plumbing.pairs import PairConfig, PairJob
from plainloop.plumbing.verdict import Score


@dataclass
class Config(TrainConfig, PairConfig):
    """Every key. `--help` lists them, with those for the model, the dataset and the run folder."""

    gives_scores = True

    def __post_init__(self) -> None:
        if self.shard:
            raise UserError("shard=true cannot split a reward model. Use LoRA to save memory")


def check_writer(cfg: Config, model: LM, rows: Sequence[Row]) -> None:
    """The starting model writes the replies that rows lack. Not every reward model can."""
    lacking = [row for row in rows if not own_replies(row)]
    if lacking and model.lacks_head:
        raise lacking[0].error(
            f"the row has no replies, and model={cfg.model} has no language-model head to write "
            "any. Give rows with chosen and rejected"
        )


def score_rows(cfg: Config, job: PairJob, rows: list[Row]) -> list[Record]:
    """mode=sample: the scores of each row's own replies. The starting model writes any it lacks."""
    model = job.trained_model()
    written = []
    if lacking := [row for row in rows if not own_replies(row)]:
        start = job.starting_model()
        check_writer(cfg, start, lacking)
        write = common.writer(
            start, job.tokenizer, cfg.max_new_tokens, temperature=cfg.temperature, top_p=cfg.top_p
        )
        written = common.answer(cfg, start, write, examples_of(lacking))
    records = []
    for row in rows:
        replies = own_replies(row) or [written.pop(0)["completion"]]
        scores = score_replies(cfg, job.encoder, model, [row] * len(replies), replies)
        records.append({"prompt": row["prompt"], "replies": replies, "scores": scores})
    return records


def main(cfg: Config) -> Record:
    device = pick_device(cfg.device)
    init_distributed(device)
    job = PairJob(cfg, device)
    job.scores = [Score("loss")]
    if cfg.mode == "export":
        return job.export(job.trained_model())

    data = job.read_preferences()
    if cfg.mode == "sample":
        return job.show(score_rows(cfg, job, data.held_out))
    if cfg.mode == "eval":
        # Where rows are only prompts, the starting model writes the replies.
        model = job.trained_model()
        writer = model if all(map(own_replies, data.held_out)) else job.starting_model()
        check_writer(cfg, writer, data.held_out)
        held_out = examples_of(job.held_out_pairs(writer))
        return job.report(*evaluate(cfg, model, job.tokenizer, held_out))

    with job.training():
        model = job.starting_model()
        check_writer(cfg, model, data.examples)
        pairs = weighted_examples(job.training_pairs(model))
        held_out = examples_of(job.held_out_pairs(model))
        run = job.start_run(model, len(pairs), cfg.pairs_per_step)
        train(cfg, model, job.tokenizer, pairs, held_out, run)
        return run.finish(model)


if __name__ == "__main__":
    launch(main, Config)
