"""In a reply of several turns, only what the assistant writes is in the loss."""

import itertools
import math

import pytest
import torch
from helpers import arguments, job_of, write_rows
from test_chat import said

import kto
import lm_dpo
import sft
from plainloop import common
from plainloop.inputs.dpo_pairs import unpaired
from plainloop.inputs.examples import as_example
from plainloop.plumbing.config import load_config

TURNS = [said("assistant", "wait"), said("tool", "RESULT"), said("assistant", "good")]
UNTAUGHT_FIRST = [said("assistant", "SKIP", weight=0), said("user", "AGAIN"), TURNS[-1]]


def job_for(script, tmp_path, rows, *words):
    data = write_rows(tmp_path / "rows.jsonl", rows)
    words = [f"data={data}", "eval_every=0", "warm_steps=0", *words]
    cfg = load_config(script.Config, arguments(script.__name__, tmp_path / script.__name__, *words))
    return cfg, job_of(cfg)


def pairs_of(tmp_path, chosen, *words):
    row = {"prompt": [said("user", "q")], "chosen": chosen, "rejected": [said("assistant", "bad")]}
    cfg, job = job_for(lm_dpo, tmp_path, [row], *words)
    return cfg, job, job.read_preferences().train


def in_the_loss(example):
    """Each reply's words. A token of the tiny model is a byte, or else the end token."""
    kept = map(itertools.compress, example.replies, example.masks)
    return [bytes(token for token in ids if token < 256).decode().split() for ids in kept]


@pytest.mark.parametrize(
    ("chosen", "words"), [(TURNS, ["wait", "good"]), (UNTAUGHT_FIRST, ["good"])]
)
def test_other_turns_are_only_read(chosen, words, tmp_path):
    _, _, pairs = pairs_of(tmp_path, chosen)
    assert in_the_loss(as_example(pairs[0])) == [words, ["bad"]]
    rows = list(map(as_example, unpaired(pairs)))
    assert list(map(in_the_loss, rows)) == [[words], [["bad"]]]
    assert list(map(in_the_loss, kto.mismatched(rows, 1000))) == [[["bad"]], [words]]


def test_the_loss_is_that_of_the_assistants_tokens(tmp_path):
    cfg, job, pairs = pairs_of(tmp_path, TURNS, "nll_weight=1")
    pair, model = as_example(pairs[0]), job.starting_model()
    ref_logp = common.frozen_logprobs(cfg, model, [pair])
    [loss], _ = lm_dpo.pair_losses(cfg, model, [pair], ref_logp)

    # sft.py's loss on the same chat is the mean over the same tokens.
    cfg, job = job_for(sft, tmp_path, [{"messages": [said("user", "q"), *TURNS]}])
    chat = sft.as_chat(sft.read_chats(cfg, job).train[0])
    metrics, _ = sft.evaluate(cfg, model, [chat])
    torch.testing.assert_close(loss.item(), math.log(2) + metrics["loss"], atol=1e-5, rtol=0)


def test_a_cut_reply_keeps_its_mask(tmp_path):
    _, _, pairs = pairs_of(tmp_path, TURNS, "max_length=36")
    assert in_the_loss(as_example(pairs[0])) == [["wait"], ["bad"]]
    assert list(map(len, pairs[0].loss_masks)) == list(map(len, pairs[0].replies))


def test_sft_shows_the_mask_that_its_loss_will_use(tmp_path, monkeypatch, capsys):
    def all_but_the_first(chat):
        return chat.tokens[:1], chat.tokens[1:], [True] * (len(chat.tokens) - 1)

    monkeypatch.setattr(sft, "with_loss_mask", all_but_the_first)
    sft.read_chats(*job_for(sft, tmp_path, [{"prompt": "abc", "completion": "d"}]))
    assert "a[[bcd<eos>]]" in capsys.readouterr().out
