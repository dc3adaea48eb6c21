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
    python sft.py configs/sft_hf.yaml data=chats.jsonl       a real model on your own rows

What to expect. `loss` falls, fast at first. Trust the held-out loss: when it turns up while the
training loss still falls, the model has begun to learn your rows by heart, and you should stop.

Read `sft_loss`, then `train`. Shapes: B rows in a micro-batch, T tokens, V vocabulary.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import common
from models import lm, lora, rows, sharding
from models.decoder import LM
from models.rows import pad
from models.sampler import generate
from models.tokenizer import Tokenizer
from plumbing.launch import launch
from plumbing.messages import UserError, progress
from plumbing.metrics import averages, standard_errors
from plumbing.plugins import load_task
from plumbing.ranks import gather, pick_device, shard
from plumbing.results import answers_a_file, report_eval, report_samples
from plumbing.run import Run
from plumbing.settings import Count, NonNegative, Share
from tasks.kit.dialogues import Example, load_examples


@dataclass
class Config(lm.TunedLMConfig):
    """SFT's own keys. `--help` lists them with those for the model, the data and the run folder."""

    rows_per_step: Count = 16  # over all ranks
    epochs: NonNegative = 0.0  # passes over the rows; above 0, it sets `steps`
    max_length: Count = 1024  # tokens in a row; a longer row is cut

    # Training samples nothing. The keys below are for mode=sample.

    max_new_tokens: Count = 128  # the most tokens in a sampled reply
    temperature: NonNegative = 0.0  # for mode=sample; 0 is greedy
    top_p: Share = 1.0  # sample only from the likeliest tokens that hold this much probability

    # The keys that may change when a run is opened again.
    FREE: ClassVar = lm.TunedLMConfig.FREE | {"epochs", "max_new_tokens", "temperature", "top_p"}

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


def token_logps(model: LM, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """`logp` and `taught` for the loss, (B, T) each. T counts from the first taught token."""
    prompts, rests, masks = zip(*map(split_row, examples), strict=True)
    taught, _ = pad(masks, model.device)
    return model.logprobs(prompts, rests), taught  # `logprobs` does the shift by one place


def split_row(example: Example) -> tuple[list[int], list[int], list[bool]]:
    """What comes before the first taught token is context only. Everything from there on is scored,
    and the mask leaves out any later turn of the user's.
    """
    first = example.taught.index(True)
    return example.ids[:first], example.ids[first:], example.taught[first:]


# --------------------------------------------------------------------------------------------------
# Data. An Example is one row as `ids`, its tokens, and `taught`, a True or False for each of them.


@dataclass
class Setup:
    """All that the config names, but the model. It is read first, so that mistakes show at once."""

    task: Any  # a module like tasks/spelling.py, or None if your files give all the rows
    tokenizer: Tokenizer
    train: list[Example]
    held_out: list[Example]


def prepare(cfg: Config) -> Setup:
    task = load_task(cfg.task, cfg.task_args)
    tokenizer = lm.load_tokenizer(cfg, task)
    train, held_out = load_examples(cfg, task, tokenizer)
    return Setup(task, tokenizer, train, held_out)


def micro_batches(cfg: Config, model: LM, examples: list[Example]) -> list[list[Example]]:
    """This rank's share of the examples, in lists that are small enough for one pass of `model`."""
    mine = {i: [[], examples[i].ids] for i in shard(len(examples))}  # no prompt is shared
    passes = rows.micro_batches(model, mine, cfg.micro_batch, cfg.micro_tokens)
    return [[examples[i] for i in one_pass] for one_pass in passes]


def as_text(example: Example) -> dict[str, Any]:
    return {"prompt": example.row["prompt"], "completion": example.row["completion"]}


# --------------------------------------------------------------------------------------------------
# Evaluation

POSITIONS_AT_ONCE = 128  # each has V logits, so a whole batch of them could fill the memory


@torch.no_grad()
def evaluate(cfg: Config, setup: Setup, model: LM) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """How well does the model predict replies that it was not trained on? (metrics, each row's)"""
    records = []
    with sharding.gathered(model):  # this matters only if shard=true
        for batch in micro_batches(cfg, model, setup.held_out):
            records += score_rows(model, batch)
    records = gather(records)

    tokens = sum(record["tokens"] for record in records)
    metrics = {}
    for key in ("loss", "token_accuracy"):  # means over all tokens, so a long row counts for more
        metrics[key] = sum(record[key] * record["tokens"] for record in records) / tokens
    metrics["exact_match"] = averages(records)["exact_match"]
    return metrics | standard_errors(records, 1, ["exact_match"]), records


def score_rows(model: LM, batch: list[Example]) -> list[dict[str, Any]]:
    prompts, rests, masks = zip(*map(split_row, batch), strict=True)
    each_hidden = model.read(prompts, rests).split([len(rest) for rest in rests])
    records = []
    for example, hidden, rest, mask in zip(batch, each_hidden, rests, masks, strict=True):
        targets = torch.tensor(rest, device=model.device)
        records.append(as_text(example) | score_row(model, hidden[mask], targets[mask]))
    return records


def score_row(model: LM, hidden: Tensor, targets: Tensor) -> dict[str, float]:
    """One row's loss, and how often the model's first guess was the token that came."""
    loss = 0.0
    right = 0
    for start in range(0, len(targets), POSITIONS_AT_ONCE):
        part = slice(start, start + POSITIONS_AT_ONCE)
        logits = model.head(hidden[part]).float()  # (positions, V)
        loss += F.cross_entropy(logits, targets[part], reduction="sum").item()  # -sum of log p
        right += int((logits.argmax(dim=-1) == targets[part]).sum())
    tokens = len(targets)
    return {
        "loss": loss / tokens,
        "token_accuracy": right / tokens,
        "exact_match": float(right == tokens),  # then greedy sampling would write this very reply
        "tokens": tokens,
    }


def sample(cfg: Config, setup: Setup, model: LM, examples: list[Example]) -> list[dict[str, Any]]:
    """mode=sample: what the model itself replies to each example's prompt."""
    records = []
    for batch in progress(common.batches(shard(len(examples)), cfg.sample_batch), "sampling"):
        replies = generate(
            model,
            setup.tokenizer,
            prompts=[examples[i].prompt for i in batch],
            rngs=[common.rng(cfg.seed, "tokens", 0, i) for i in batch],
            max_new_tokens=cfg.max_new_tokens,
            temperature=cfg.temperature,
            top_p=cfg.top_p,
        )
        for i, reply in zip(batch, replies, strict=True):
            records.append({"prompt": examples[i].row["prompt"], "completion": reply.text})
    return gather(records)


# --------------------------------------------------------------------------------------------------
# Distributed helpers. Every script has the same two, so that its whole loop is in one file.


def init_distributed(device: torch.device) -> None:
    """Join the other processes, or "ranks", that torchrun started, if there are any."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ and not dist.is_initialized():
        # NCCL carries tensors between GPUs. gloo carries all that lives on the CPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))


def sync_gradients(params: Sequence[Tensor]) -> None:
    """Add up the ranks' gradients, so that every rank takes the same step.

    Each rank has divided its loss by a count over all ranks, so this sum is the true mean.
    DistributedDataParallel would start sending during the backward pass, which is faster, but it
    averages the ranks equally and needs each of them to have rows.
    """
    grads = []
    for p in params:
        if p.grad is None:  # this rank had no rows
            p.grad = torch.zeros_like(p)
        grads.append(p.grad)
    if not dist.is_initialized():
        return

    # A large gradient is summed where it lies. The small ones travel together in one message,
    # which is far faster than a message each.
    small = []
    for grad in grads:
        if grad.numel() > 2**17:
            dist.all_reduce(grad, dist.ReduceOp.SUM)
        else:
            small.append(grad)
    if small:
        message = torch.cat([grad.flatten() for grad in small])
        dist.all_reduce(message, dist.ReduceOp.SUM)
        sums = message.split([grad.numel() for grad in small])
        for grad, total in zip(small, sums, strict=True):
            grad.copy_(total.view_as(grad))


# --------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, setup: Setup, device: torch.device) -> None:
    run = Run(cfg)  # the run folder: logs, checkpoints and the progress bar
    model = lm.load_model(cfg, setup.task, device)
    # With LoRA the model is frozen, and only its small added matrices are trained: models/lora.py.
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)
    if cfg.epochs:
        cfg.steps = math.ceil(cfg.epochs * len(setup.train) / cfg.rows_per_step)
    run.begin(model, optimizer)  # if the run was stopped, this restores its last checkpoint

    eval_every = cfg.eval_every if setup.held_out else 0
    if eval_every and run.owes_evaluation():
        run.log_eval(run.state["step"], *evaluate(cfg, setup, model))

    for step in run.steps():
        # 1. Draw the step's rows. Every rank draws the same ones, so each can count their tokens.
        drawn = common.draw_rows(len(setup.train), cfg.rows_per_step, cfg.seed, step)
        examples = [setup.train[i] for i in drawn]
        count = sum(example.taught.count(True) for example in examples)

        # 2. Add up the gradient over this rank's share of them. They may not fit in memory all at
        # once, so take a micro-batch at a time: each `backward` adds to the gradient so far.
        lora.set_dropout(model, cfg.lora_dropout, common.dropout_seed(cfg.seed, step))
        parts = []
        for batch in model.each_pass(micro_batches(cfg, model, examples)):
            logp, taught = token_logps(model, batch)  # (B, T) each
            loss = sft_loss(logp, taught, count)
            loss.backward()
            parts.append(loss.item())
            del logp, loss  # free what is left of the graph before the next pass
        lora.set_dropout(model, 0.0)  # evaluation has none

        # 3. Sum over the ranks, cap the gradient's norm, and step. The cap keeps one odd batch from
        # undoing the run. If the norm is inf or NaN, the step would ruin the weights, so skip it.
        if not cfg.shard:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        norm = torch.nn.utils.clip_grad_norm_(params, cfg.max_grad_norm)
        grad_norm = sharding.whole(norm).item()
        if math.isfinite(grad_norm):
            common.set_learning_rate(optimizer, cfg, step)
            optimizer.step()
            run.state["updates"] += 1
        optimizer.zero_grad()
        run.lap("update")  # for the log: how long that took

        # 4. Log, evaluate, save.
        metrics = {
            "loss": sum(gather(parts)),
            "tokens": count / len(examples),  # taught tokens in the average row
            "grad_norm": grad_norm,
            "lr": common.learning_rate(cfg, step),
        }
        run.log(step, "train", metrics, show=["loss"])
        run.log_samples(step, "train", [as_text(examples[0])])
        if run.evaluation_due(step, eval_every):
            run.log_eval(step, *evaluate(cfg, setup, model))
        run.end_step(step)

    if run.finish():  # False if no update was ever made
        lm.save_model(cfg, model, "final")


def main(cfg: Config) -> None:
    device = pick_device(cfg.device)
    init_distributed(device)
    setup = prepare(cfg)
    if cfg.mode == "train":
        train(cfg, setup, device)
        return

    model = lm.load_trained(cfg, setup.task, device)
    if cfg.mode == "eval":
        report_eval(cfg, *evaluate(cfg, setup, model))
    elif cfg.mode == "sample":
        examples = setup.held_out if answers_a_file(cfg) else setup.held_out[:4]
        report_samples(cfg, sample(cfg, setup, model, examples))
    else:
        lm.save_model(cfg, model, "export")


if __name__ == "__main__":
    launch(main, Config)
