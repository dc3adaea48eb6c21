"""SFT, or supervised fine-tuning: teach a language model to write the replies that you show it.

Start reading here. The other scripts share this outline: get a batch, compute a loss, and step.
Some of them sample their own batch.

The idea. At each position of a text, a language model gives a probability p to every token that
might come next. Show it a good reply, and raise the probability of each token that really did come:

    loss = -(sum of log p(token | all the tokens before it)) / (the count of those tokens)

This is the loss of pretraining, but for one thing: only the assistant's tokens count. We call them
the taught tokens. The model reads the others, but it is not asked to write the user's questions.

One row, by hand. Its prompt is "2 + 3 =", and its reply is "5" and the end token:

    the model reads        2       +       3       =       5
    and should predict     +       3       =       5       <end>
    is that taught?        no      no      no      yes     yes
    p of that token                                0.2     0.5

    loss = -(log 0.2 + log 0.5) / 2 = 1.15

The two lines of tokens are one text, shifted by one place. The end token is taught too, or the
model would never learn to stop.

p is a softmax over the model's scores, its logits, and that makes the gradient simple. For the
right token's logit it is (p - 1) / count: -0.4 for "5", and -0.25 for the end token. For each wrong
token's logit it is that token's p / count. So a step moves probability from the wrong tokens to the
right one, and moves most where the model was most surprised.

What SFT cannot do. The model always reads the right tokens so far, never its own mistakes, and it
is never told that a reply is bad. lm_dpo.py adds bad replies, and grpo.py lets it try for itself.

Run it:

    python sft.py configs/sft_char.yaml                      a tiny model, with no download
    python sft.py model=ORG/NAME data=chats.jsonl            a real model on your own rows

What to expect. `loss` falls, fast at first. Trust the held-out loss: when it turns up while the
training loss still falls, the model has begun to learn your rows by heart, and you should stop.

Read `sft_loss`, then `train`. Shapes: B rows in a micro-batch, T tokens, V vocabulary.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from plainloop import common
from plainloop.common import Record, averages, gather, standard_errors
from plainloop.inputs.batching import answer_rows, my_batches, my_share
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.row import Row
from plainloop.inputs.sft_examples import load_examples
from plainloop.models import loading, sharding
from plainloop.models.decoder import LM
from plainloop.models.devices import pick_device
from plainloop.models.key_types import Count, Free, NonNegative, Shaping, Share
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.rows import pad
from plainloop.models.saving import save_model
from plainloop.plumbing.launch import launch
from plainloop.plumbing.run import Run


@dataclass
class Config(loading.TuningKeys, loading.LMConfig):
    """SFT's own keys. `--help` lists them with those for the model, the data and the run folder."""

    rows_per_step: Count = 16  # over all ranks
    # tokens in a row; a longer row is cut. null, a real model's default, is its whole context
    max_length: Shaping[Count | None] = 1024
    # builds the reply from a row's columns, as prompt_template builds the prompt
    completion_template: Shaping[str] = ""

    # Training samples nothing. The keys below are for mode=sample.

    max_new_tokens: Free[Count] = 128  # the most tokens in a sampled reply
    temperature: Free[NonNegative] = 0.0  # for mode=sample; 0 is greedy
    # sample only from the likeliest tokens that hold this much probability
    top_p: Free[Share] = 1.0

    usual_rates = (2e-5, 2e-4)  # the default lr for a real model: all weights, and LoRA
    has_fixed_rows = True

    def __post_init__(self) -> None:
        if self.rewards:
            raise UserError("rewards: sft.py has no rewards. It learns from the rows' own replies")


# --------------------------------------------------------------------------------------------------
# The loss


def sft_loss(
    logp: torch.Tensor,  # (B, T) log p of each token, given those before it. It has the gradient
    taught: torch.Tensor,  # (B, T) True on the assistant's tokens; False on the rest and on padding
    count: int,  # the taught tokens of the whole step, of which these B rows may be only a part
) -> torch.Tensor:
    """These rows' part of the step's loss: one number."""
    # Why not take the mean over these rows? A token in a micro-batch of short replies would then
    # weigh more than one among long replies, and the gradient would depend on how the step was
    # split. With one count for the whole step, the parts add up to the mean over all its tokens.
    return -logp[taught].sum() / count


# --------------------------------------------------------------------------------------------------
# Training. A Row has its tokens in `prompt_ids` and `replies[0]`, and a mask for those, `taught`.


def train(cfg: Config, run: Run, model: LM, rows: Sequence[Row]) -> None:
    # With LoRA the model is frozen, and only its small added matrices are trained: models/lora.py.
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)

    # `run` is the run folder. If this run was stopped, it restores the last checkpoint first.
    for step in run.steps(model, optimizer, len(rows), cfg.rows_per_step):
        # 1. Draw the step's rows. Every rank draws the same ones, so each can count their tokens.
        numbers = common.draw_rows(len(rows), cfg.rows_per_step, cfg.seed, step)
        drawn = [rows[i] for i in numbers]
        count = sum(sum(row.taught) for row in drawn)

        # 2. The loss and its gradient, on this rank's share of the rows.
        losses = accumulate_gradient(cfg, model, drawn, count)

        # 3. Sum over the ranks, cap the gradient's norm, and step. The cap keeps one odd batch from
        # undoing the run. If the norm is inf or NaN, the step would ruin the weights, so skip it.
        if not cfg.shard:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        grad_norm = torch.nn.utils.clip_grad_norm_(params, cfg.max_grad_norm)
        if run.allows_update(grad_norm):
            optimizer.step()
        optimizer.zero_grad()

        # 4. Log, and evaluate and save if it is time to.
        metrics = {"loss": sum(gather(losses)), "tokens": count / len(drawn)}
        run.end_step(metrics, [as_text(drawn[0])])


@retried_if_out_of_memory
def accumulate_gradient(cfg: Config, model: LM, rows: list[Row], count: int) -> list[float]:
    """The rows may not fit in memory at once, so take a micro-batch at a time.

    Each `backward` adds to the gradient so far. Returns each micro-batch's part of the loss.
    """
    losses = []
    for places in my_batches(cfg, model, rows):
        batch = [rows[i] for i in places]
        # `logprobs` does the shift by one place. The prompt is only read, and gets no log p.
        prompts = [row.prompt_ids for row in batch]
        logp = model.logprobs(prompts, [row.replies[0] for row in batch])
        taught, _ = pad([row.taught for row in batch], model.device)  # (B, T), as logp is
        loss = sft_loss(logp, taught.bool(), count)
        loss.backward()
        losses.append(loss.item())
        del logp, loss  # free what is left of the graph before the next pass
    return losses


def as_text(row: Row) -> Record:
    return {"prompt": row["prompt"], "completion": row["completion"]}


# --------------------------------------------------------------------------------------------------
# Evaluation

POSITIONS_AT_ONCE = 128  # each has V logits, so a whole batch of them could fill the memory


def evaluate(cfg: Config, model: LM, rows: list[Row]) -> tuple[Record, list[Record]]:
    """How well does the model predict replies that it was not trained on? (metrics, each row's)"""
    records = gather(score_my_rows(cfg, model, rows))
    tokens = sum(record["tokens"] for record in records)
    metrics = {}
    for key in ("loss", "token_accuracy"):  # means over all tokens, so a long row counts for more
        metrics[key] = sum(record[key] * record["tokens"] for record in records) / tokens
    metrics["exact_match"] = averages(records)["exact_match"]
    return metrics | standard_errors(records, 1, ["exact_match"]), records


@retried_if_out_of_memory
@torch.no_grad()
def score_my_rows(cfg: Config, model: LM, rows: list[Row]) -> list[Record]:
    records: list[Record] = []
    with sharding.gathered(model):  # this matters only if shard=true
        for places in my_share(cfg, model, rows):
            batch = [rows[i] for i in places]
            replies = [row.replies[0] for row in batch]
            hidden = model.read([row.prompt_ids for row in batch], replies)
            records += map(partial(score_row, model), batch, hidden.split(list(map(len, replies))))
    return records


def score_row(model: LM, row: Row, hidden: Tensor) -> Record:
    """One row's loss, and how often the model's first guess was the token that came."""
    taught = torch.tensor(row.taught, device=model.device).bool()
    targets = torch.tensor(row.replies[0], device=model.device)[taught]
    loss = 0.0
    right = 0
    parts = hidden[taught].split(POSITIONS_AT_ONCE)
    for part, wanted in zip(parts, targets.split(POSITIONS_AT_ONCE), strict=True):
        logits = model.head(part).float()  # (positions, V)
        loss += F.cross_entropy(logits, wanted, reduction="sum").item()  # -sum of log p
        right += int((logits.argmax(dim=-1) == wanted).sum())
    tokens = len(targets)
    return as_text(row) | {
        "loss": loss / tokens,
        "token_accuracy": right / tokens,
        "exact_match": float(right == tokens),  # then greedy sampling would write this very reply
        "tokens": tokens,
    }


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
    # The rows are read before the model, so that a mistake in them shows at once.
    encoder = Encoder(cfg)
    data = load_examples(encoder)
    with Run(cfg, data) as run:
        model = loading.load_model(cfg, encoder.task, device)
        return run.do(  # whichever of these `mode` asks for
            train=partial(train, cfg, run, model, data.train),
            evaluate=partial(evaluate, cfg, model, data.held_out),
            sample=partial(answer_rows, cfg, model, encoder.tokenizer, data.held_out),
            save=partial(save_model, cfg, encoder.tokenizer, model),
        )


if __name__ == "__main__":
    launch(main, Config)
