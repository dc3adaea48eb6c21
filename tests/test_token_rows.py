"""sft.py on rows of input_ids and labels. The tiny model's ids are bytes, and 256 is its end."""

import csv
import json
from pathlib import Path

import pytest
import torch
from helpers import arguments, chats_of, job_of, logged, refusal, run, write_rows

import sft
from plainloop.inputs.dataset import Data
from plainloop.inputs.sft_examples import sft_reader
from plainloop.plumbing.config import load_config

IDS = [*b"ab=cd", 256]
X = -100
GOOD = {"input_ids": IDS, "labels": [X, X, X, *IDS[3:]]}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(rows, *words):
    write_rows(Path("rows.jsonl"), rows)
    usual = ["data=rows.jsonl", "warm_steps=0", "eval_every=0"]
    return load_config(sft.Config, arguments("sft", "run", *usual, *words))


def read(rows, *words):
    return chats_of(config(rows, *words))


def shown(row):
    """Its tokens, with those in the loss in capitals, and the end token as $."""
    chat = sft.as_chat(row)
    letters = ["$" if token == 256 else chr(token) for token in chat.tokens]
    pairs = zip(letters, chat.by_assistant, strict=True)
    return "".join(letter.upper() if is_in_loss else letter for letter, is_in_loss in pairs)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, "aBCDEF"),
        ({"labels": [*b"abcdef"]}, "aBCDEF"),
        ({"labels": [X, X, 99, X, 101, X]}, "abCdE"),
        ({"completion_mask": [0, 0, 0, 1, 1, 1]}, "abcDEF"),
        ({"assistant_masks": [False, True, False, True, True, True]}, "aBcDEF"),
        ({"completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [0, 1, 0, 1, 0, 1]}, "abcDeF"),
        ({"labels": [X, 98, 99, X, 101, 102], "completion_mask": [0, 0, 1, 1, 1, 1]}, "abCdEF"),
        ({"attention_mask": [0, 1, 1, 1, 0, 0]}, "bCD"),
        ({"position_ids": [0, 1, 2, 3, 4, 5], "seq_lengths": [6]}, "aBCDEF"),
        ({"prompt": "other", "completion": "text"}, "aBCDEF"),
    ],
)
def test_the_loss_mask_is_what_the_row_says(columns, expected):
    [row] = read([{"input_ids": [*b"abcdef"]} | columns]).train
    assert shown(row) == expected


@pytest.mark.parametrize(
    ("columns", "reason", "detail"),
    [
        ({"input_ids": [257, *IDS[1:]]}, "outside the model's vocabulary, 0 to 256", ": 257"),
        ({"input_ids": [X, *IDS[1:]]}, "outside the model's vocabulary", ": -100"),
        ({"labels": IDS[1:]}, "the lengths of labels and input_ids differ", ": 5 and 6"),
        ({"labels": [*IDS[1:], X]}, "not shifted", ": labels[0] is 98, but input_ids[0] is 97"),
        ({"labels": [X] * 6}, "no token is in the loss", ")"),
        ({"labels": None}, "labels is empty", ")"),
        ({"labels": 1}, "labels must be a flat list", ": 1"),
        ({"input_ids": [IDS]}, "input_ids must be a flat list", ": [["),
        ({"input_ids": []}, "input_ids is empty", ")"),
        ({"completion_mask": [0.5] * 6}, "completion_mask must hold only 0 and 1", ": 0.5"),
        ({"attention_mask": [1, 0, 1, 1, 1, 1]}, "a 0 between its 1s", ")"),
        ({"attention_mask": [0] * 6}, "attention_mask is all 0", ")"),
        ({"seq_lengths": [3, 3]}, "packed from several examples", ")"),
        ({"position_ids": [0, 1, 2, 0, 1, 2]}, "position_ids do not count up", ")"),
        ({"loss_mask": [1] * 6}, "the column loss_mask has no effect", ")"),
    ],
)
def test_a_row_that_cannot_be_used_names_its_line(columns, reason, detail):
    message = refusal(read, [GOOD, GOOD | columns])
    assert reason in message and f"rows.jsonl, line 2{detail}" in message


def test_labels_on_padding_are_told_of(capsys):
    padded = {"input_ids": [*b"abc", 256], "labels": [*b"abc", 256], "attention_mask": [1, 1, 1, 0]}
    assert shown(read([padded]).train[0]) == "aBC"
    assert "1 with padding that is marked for the loss" in capsys.readouterr().err


def test_max_length_cuts_and_a_table_may_hold_the_ids():
    with open("rows.csv", "w") as file:
        csv.writer(file).writerows([GOOD, map(json.dumps, GOOD.values())])
    assert shown(read([], "data=rows.csv").train[0]) == "ab=CD$"
    assert shown(read([GOOD], "max_length=4").train[0]) == "ab=C"


def test_the_text_beside_the_ids_is_read_if_a_key_asks_or_a_stored_run_did():
    rows = [GOOD | {"prompt": "x=", "completion": "y"}]
    for key in ("ignore_columns=[input_ids,labels]", "prompt_template={prompt}"):
        assert shown(read(rows, key).train[0]) == "x=Y$"

    job = job_of(config(rows))
    keys = job.data_keys("")
    keys.predates_row_rules = True
    data = Data(keys, sft_reader(job.encoder, None, 0))
    data.read_splits(["train"])
    assert (shown(data.train[0]), data.differences) == ("x=Y$", [])


def test_rows_are_held_out_by_their_prompt_and_sampled_from_it():
    rows = []
    for reply in (b"yes", b"no"):
        for n in range(10, 100):
            rows.append({"input_ids": [*b"%d?" % n, *reply], "labels": [X, X, X, *reply]})
    held_out = read(rows, "eval_every=2").held_out
    prompts = [row["prompt"] for row in held_out]
    assert [row["completion"] for row in held_out] == ["yes", "yes", "no", "no"]
    assert prompts[:2] == prompts[2:]
    asked = read(rows, "eval_every=2", "mode=sample").held_out
    assert [bytes(row.prompt_ids).decode() for row in asked] == prompts


def test_a_first_label_of_minus_100_does_not_make_a_prompt_of_the_first_token():
    rows = [{"input_ids": [*b"<%d" % n], "labels": [X, *b"%d" % n]} for n in range(10, 100)]
    assert [len(row["prompt"]) for row in read(rows, "eval_every=2").held_out] == [3, 3]


def test_mode_sample_answers_rows_of_ids():
    text = {"input_ids": [*b"abcdef"], "labels": [*b"abcdef"]}
    rows = [GOOD, text, {"input_ids": [*b"why?"], "labels": [X] * 4}]
    words = ["eval_data=rows.jsonl", "mode=sample"]
    asked = [bytes(row.prompt_ids) for row in read(rows, *words).held_out]
    assert asked == [b"ab=", b"abcd", b"why?"]
    run("sft", "run", "warm_steps=0", *words)
    answers = list(map(json.loads, Path("run/answers.jsonl").read_text().splitlines()))
    assert [answer["input_ids"] for answer in answers] == [row["input_ids"] for row in rows]


def test_the_loss_is_that_of_transformers(checkpoint):
    from transformers import AutoModelForCausalLM

    folder = checkpoint("llama")
    batch = {
        "input_ids": [[1, 50, 60, 70, 80, 0], [9, 8, 7, 6, 0, 0], [0, 0, 20, 2, 40, 290]],
        "labels": [[X, X, 60, X, 80, 0], [9, 8, 7, 6, X, X], [X, X, X, X, 40, 290]],
        "attention_mask": [[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]],
    }
    tensors = {name: torch.tensor(values) for name, values in batch.items()}
    expected = AutoModelForCausalLM.from_pretrained(folder)(**tensors).loss.item()

    rows = [{name: batch[name][i] for name in batch} for i in range(3)]
    data = write_rows(Path("rows.jsonl"), rows)
    words = [f"model={folder}", "task=", f"data={data}", f"eval_data={data}", "warm_steps=0"]
    run("sft", "run", *words, "rows_per_step=3", "micro_batch=2", "steps=1")
    assert logged(Path("run"), "loss") == pytest.approx([expected], rel=1e-5)
    assert logged(Path("run"), "loss", "eval")[0] == pytest.approx(expected, rel=1e-5)
