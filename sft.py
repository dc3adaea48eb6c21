"""SFT, or supervised fine-tuning: teach a language model to write the replies that you show it.

Start reading here. The other scripts share this outline: get a batch, compute a loss, and step.
Some of them sample their own batch.

The idea. At each position of a text, a language model gives a probability p to every token that
might come next. Show it a good reply, and raise the probability of each token that really did come:

    loss = -(sum of log p(token | all the tokens before it)) / (the count of those tokens)

This is the loss of pretraining, but for one thing: only the assistant's tokens count. The loss
mask picks them. The model reads the others, but it is not asked to write the user's questions.

One row, by hand. Its prompt is "2 + 3 =", and its reply is "5" and the end token:

    the model reads        2       +       3       =       5
    and should predict     +       3       =       5       <end>
    in the loss mask?      no      no      no      yes     yes
    p of that token                                0.2     0.5

    loss = -(log 0.2 + log 0.5) / 2 = 1.15

The two lines of tokens are one text, shifted by one place. The end token is in the loss too, or
the model would never learn to stop.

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

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from plainloop import common
from plainloop.common import Record, averages, gather, is_due, standard_errors
from plainloop.models import batching, lora, sharding
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, Free, NonNegative, Shaping, Share, Training
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.rows import pad


@dataclass
class TrainConfig(common.LanguageKeys):
    """The keys that `train` reads: SFT's own, and those of the base class, in common.py."""

    lr: NonNegative = 2e-5  # the peak learning rate
    lr_with_lora = 2e-4  # the command line's default for it, if lora_rank is above 0
    rows_per_step: Count = 16  # the batch size, over all ranks


# --------------------------------------------------------------------------------------------------
# The loss


def sft_loss(
    logp: torch.Tensor,  # (B, T) log p of each token, given those before it. It has the gradient
    taught: torch.Tensor,  # (B, T) the loss mask: True on the tokens to learn, False on padding
    count: int,  # the tokens in the whole step's loss mask. These B rows may be only a part of it
) -> torch.Tensor:
    """These rows' part of the step's loss: one number."""
    # Why not take the mean over these rows? A token in a micro-batch of short replies would then
    # weigh more than one among long replies, and the gradient would depend on how the step was
    # split. With one count for the whole step, the parts add up to the mean over all its tokens.
    return -logp[taught].sum() / count


@dataclass
class Chat:
    """One row of the dataset, after the chat template."""

    tokens: list[int]
    # For each token: did the assistant write it? That is true of each of its turns, with their tool
    # calls and end token, unless the row marks a turn as not to be learned. Of plain text, it is
    # true of all. It is false of the system prompt, the user's turns and the template's headers.
    by_assistant: list[bool]
    text: Record  # {"prompt": ..., "completion": ...}, for the log


def with_loss_mask(chat: Chat) -> tuple[list[int], list[int], list[bool]]:
    """(the prompt, the tokens that follow it, which of those are in the loss)"""
    mask = list(chat.by_assistant)  # to train on the user's turns too, make this all True
    mask[0] = False  # nothing comes before the first token to predict it from
    # The tokens before the first one in the loss need no logits, so they count as the prompt.
    start = mask.index(True)
    return chat.tokens[:start], chat.tokens[start:], mask[start:]


# --------------------------------------------------------------------------------------------------
# Training


def train(
    cfg: TrainConfig, model: LM, chats: Sequence[Chat], held_out: Sequence[Chat], run: common.Run
) -> None:
    # With LoRA the model is frozen, and only its small added matrices are trained: models/lora.py.
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)

    def validate(step: int) -> None:
        """Score the held-out examples, and keep the weights if they are the best so far."""
        if cfg.eval_every > 0 and held_out and not run.has_evaluated(step):
            run.log_evaluation(step, *evaluate(cfg, model, held_out))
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

        # 1. Draw the step's batch. Every rank draws the same one, so each can count its tokens.
        drawn = common.draw_rows(len(chats), cfg.rows_per_step, cfg.seed, step)
        batch = [chats[i] for i in drawn]
        count = sum(sum(mask) for _, _, mask in map(with_loss_mask, batch))

        # 2. The loss and its gradient, on this rank's share of the batch.
        losses = accumulate_gradient(cfg, model, common.my_share(batch), count)

        # 3. Sum over the ranks, clip the gradient, and step. Clipping keeps one odd batch from
        # undoing the run. Skip the step if the gradient is inf or NaN, which would ruin the
        # weights, or if it is 0, when Adam's momentum alone would move them.
        if not model.is_sharded:  # a sharded model has summed them in the backward pass
            sync_gradients(params)
        grad_norm = common.clip_gradients(params, cfg.max_grad_norm)
        if math.isfinite(grad_norm) and grad_norm > 0:
            optimizer.step()
        optimizer.zero_grad()
        lora.set_dropout(model, 0.0)  # evaluation has none

        # 4. Log, evaluate, save, and perhaps stop.
        metrics = {"loss": sum(gather(losses)), "tokens": count / len(batch)}
        run.log(step, metrics | {"grad_norm": grad_norm, "lr": lr}, [batch[0].text])
        if is_due(step, cfg.eval_every, cfg.steps):
            validate(step)
        must_stop = run.must_stop()  # after Ctrl-C, or if training has diverged
        is_best = step == run.best_step  # a checkpoint must know which step best/ holds
        if must_stop or is_best or is_due(step, cfg.save_every, cfg.steps):
            run.save()
        if must_stop:
            break


@retried_if_out_of_memory
def accumulate_gradient(cfg: TrainConfig, model: LM, chats: list[Chat], count: int) -> list[float]:
    """The chats may not fit in memory at once, so take a micro-batch at a time.

    Each `backward` adds to the gradient so far. Returns each micro-batch's part of the loss.
    """
    rows = [with_loss_mask(chat) for chat in chats]
    losses = []
    for places in batching.micro_batches(cfg, model, [row[:2] for row in rows]):
        prompts, replies, masks = zip(*[rows[i] for i in places], strict=True)
        logp = model.logprobs(prompts, replies)  # (B, T). It does the shift by one place
        mask, _ = pad(masks, model.device)  # (B, T)
        loss = sft_loss(logp, mask, count)
        loss.backward()
        losses.append(loss.item())
        del logp, loss  # free what is left of the graph before the next pass
    return losses


# --------------------------------------------------------------------------------------------------
# Evaluation

POSITIONS_AT_ONCE = 128  # each has V logits, so a whole batch of them could fill the memory


def evaluate(cfg: TrainConfig, model: LM, chats: Sequence[Chat]) -> tuple[Record, list[Record]]:
    """How well does the model predict replies that it was not trained on? (metrics, each row's)"""
    records = gather(score_chats(cfg, model, common.my_share(chats)))
    tokens = sum(record["tokens"] for record in records)
    metrics = {}
    for key in ("loss", "token_accuracy"):  # means over all tokens, so a long row counts for more
        metrics[key] = sum(record[key] * record["tokens"] for record in records) / tokens
    metrics["exact_match"] = averages(records)["exact_match"]
    return metrics | standard_errors(records, None, ["exact_match"]), records


@retried_if_out_of_memory
@torch.no_grad()
def score_chats(cfg: TrainConfig, model: LM, chats: list[Chat]) -> list[Record]:
    rows = [with_loss_mask(chat) for chat in chats]
    records = []
    with sharding.gathered(model):  # this matters only if shard=true
        for places in batching.lone_micro_batches(cfg, model, [row[:2] for row in rows]):
            prompts, replies, masks = zip(*[rows[i] for i in places], strict=True)
            flat = model.read(prompts, replies)  # the hidden state before each reply token
            hidden = flat.split([len(reply) for reply in replies])  # (its tokens, width) for each
            for i, own, reply, mask in zip(places, hidden, replies, masks, strict=True):
                records.append(chats[i].text | score_reply(model, own, reply, mask))
    return records


def score_reply(model: LM, hidden: Tensor, reply: list[int], mask: list[bool]) -> Record:
    """One reply's cross-entropy, and how often the model's first guess was the token that came."""
    in_loss = torch.tensor(mask, device=model.device)
    targets = torch.tensor(reply, device=model.device)[in_loss]
    loss = 0.0
    right = 0
    parts = hidden[in_loss].split(POSITIONS_AT_ONCE)
    for part, wanted in zip(parts, targets.split(POSITIONS_AT_ONCE), strict=True):
        logits = model.head(part).float()  # (positions, V)
        loss += F.cross_entropy(logits, wanted, reduction="sum").item()  # -sum of log p
        right += int((logits.argmax(dim=-1) == wanted).sum())
    tokens = len(targets)
    return {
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


# ==================================================================================================
# The command line. All above this line needs only common.py and models/. To paste this script into
# your own project, take that part and write another `main`: see docs/python.md.

from plainloop.inputs.dataset import Data
from plainloop.inputs.examples import OnDemand, examples_of
from plainloop.inputs.row import Row
from plainloop.inputs.sft_examples import sft_reader
from plainloop.models.devices import pick_device
from plainloop.models.loading import TuningKeys
from plainloop.plumbing.language import LanguageJob, LMConfig
from plainloop.plumbing.launch import launch
from plainloop.plumbing.scoring import Scorer, or_prompts
from plainloop.plumbing.verdict import Score


@dataclass
class Config(TrainConfig, TuningKeys, LMConfig):
    """Every key. `--help` lists them, with those for the model, the dataset and the run folder."""

    # how many times to go through `data`. It sets `steps`, unless that key is given
    epochs: Training[NonNegative] = 1.0
    # tokens in a row; a longer row is cut. null: the model's context
    max_length: Shaping[Count | None] = None
    # builds the reply from a row's columns, as prompt_template builds the prompt
    completion_template: Shaping[str] = ""

    # Training samples nothing. The keys below are for mode=sample, and mode=eval with rewards.

    max_new_tokens: Free[Count] = 128  # the most tokens in a sampled reply
    temperature: Free[NonNegative] = 0.0  # for sampled replies; 0 is greedy
    # sample only from the likeliest tokens that hold this much probability
    top_p: Free[Share] = 1.0

    has_fixed_rows = True

    def __post_init__(self) -> None:
        if self.rewards and self.mode != "eval":
            raise UserError(
                "rewards: sft.py has no rewards outside mode=eval, where they score what the model "
                "writes. It learns from the rows' own replies"
            )


def read_chats(cfg: Config, job: LanguageJob) -> Data:
    reader = sft_reader(job.encoder, None if cfg.data else job.task, cfg.eval_size)
    if cfg.mode == "sample" and job.has_new_rows():
        reader.lines_as = "prompt"  # otherwise a line of plain text is text to learn
    data = job.read(reader)
    data.check_columns()
    if cfg.mode == "train":  # show the mask that the loss will use
        first = copy.copy(data.train[0])
        first.prompt_ids, reply, first.taught = with_loss_mask(as_chat(first))
        first.replies = [reply]
        job.show_first_row([first])
    return data


def as_chat(row: Row) -> Chat:
    tokens = [*row.prompt_ids, *row.replies[0]]
    by_assistant = [False] * len(row.prompt_ids) + list(map(bool, row.taught))
    return Chat(tokens, by_assistant, {"prompt": row["prompt"], "completion": row["completion"]})


def writer_for(cfg: Config, job: LanguageJob, model: LM) -> common.Writer:
    return common.writer(
        model, job.tokenizer, cfg.max_new_tokens, temperature=cfg.temperature, top_p=cfg.top_p
    )


def score_replies(cfg: Config, job: LanguageJob) -> Record:
    """mode=eval with rewards: the scores of the model's replies, and its loss on the rows' own."""
    reader = sft_reader(job.encoder, None if cfg.data else job.task, cfg.eval_size)
    was_trained_with = job.folder.has_run() and not job.has_new_rows()
    data = job.read(reader if was_trained_with else or_prompts(reader))
    scorer = Scorer(job)
    model = job.trained_model()
    samples = scorer.replies(cfg, model, writer_for(cfg, job, model))
    chats = [as_chat(row) for row in data.held_out if row.replies]
    metrics, _ = evaluate(cfg, model, chats) if chats else ({}, [])
    return job.report(metrics, samples)


def main(cfg: Config) -> Record:
    device = pick_device(cfg.device)
    init_distributed(device)
    job = LanguageJob(cfg, device)
    job.scores = [Score("loss", weight="tokens")]
    if cfg.mode == "export":
        return job.export(job.trained_model())
    if cfg.scores_replies:
        return score_replies(cfg, job)

    data = read_chats(cfg, job)
    if cfg.mode == "sample":
        model = job.trained_model()
        write = writer_for(cfg, job, model)
        return job.show(common.answer(cfg, model, write, examples_of(data.held_out)))

    held_out = [as_chat(row) for row in data.held_out]
    if cfg.mode == "eval":
        return job.report(*evaluate(cfg, job.trained_model(), held_out))

    chats = OnDemand(len(data.train), lambda i: as_chat(data.train[i]))
    with job.training():
        model = job.starting_model()
        run = job.start_run(model, len(chats), cfg.rows_per_step)
        train(cfg, model, chats, held_out, run)
        return run.finish(model)


if __name__ == "__main__":
    launch(main, Config)
