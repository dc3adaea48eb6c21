"""Which replies a file gives: rated ones, tool calls, and text that spells a special token."""

import json
from types import SimpleNamespace

import pytest
from helpers import (
    VARIED,
    chats_of,
    job_of,
    laid_out,
    refusal,
    write_rows,
)
from test_chat import CALL, WEATHER, said

import grpo
import reward_model
import sft
from plainloop.inputs.captions import caption_layout, check_words
from plainloop.inputs.dataset import Data, DataKeys, Reader
from plainloop.inputs.pair_layouts import kto_layout, preference_layout
from plainloop.inputs.sft_layouts import example_layout
from plainloop.models.audio.speech import parse_digits
from plainloop.plumbing.config import load_config
from plainloop.plumbing.folder import RunFolder


def config(script, tmp_path, rows, *words):
    data = write_rows(tmp_path / "rows.jsonl", rows)
    words = (f"data={data}", f"out_dir={tmp_path}/run", "eval_every=0", *words)
    return load_config(script.Config, words)


def pairs_of(tmp_path, rows, *words):
    job = job_of(config(reward_model, tmp_path, rows, "task=lookup", "rewards={}", *words))
    job.task = None
    job.read_preferences()
    with job.training():
        pairs = job.training_pairs(None)
    return [(pair["chosen"], pair["rejected"]) for pair in pairs]


# --------------------------------------------------------------------------------------------------
# Rated replies


def chat(reply):
    return [said("user", "q"), said("assistant", reply)]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (lambda text, n: {"prompt": "q", "response": text, "Stars": n, "score": -n}, "Stars"),
        (lambda text, n: {"prompt": "q", "completion": text, "by": {"ann": n}}, "by.ann"),
        (lambda text, n: {"prompt": "q", "output": text, "label": n}, "label"),
        (lambda text, n: {"prompt": "q", "responses": [text], "votes": [n]}, "votes"),
        (lambda text, n: {"messages": chat(text), "stars": n}, "stars"),
    ],
)
def test_score_column_pairs_replies_by_their_rating(row, key, tmp_path):
    rows = [row("bad", 0), row("good", 1)]
    assert pairs_of(tmp_path, rows, f"score_column={key}") == [("good", "bad")]


def test_the_refusal_offers_score_column_and_a_misspelt_one_is_named(tmp_path):
    rows = [{"prompt": "q", "response": text, "stars": len(text)} for text in ("a", "bb")]
    assert "score_column=NAME. Nothing reads stars" in refusal(pairs_of, tmp_path, rows)
    assert "did you mean stars" in refusal(pairs_of, tmp_path, rows, "score_column=star")


def test_a_rated_reply_that_is_blank_is_counted(tmp_path):
    rows = [{"prompt": "q", "response": text, "score": len(text)} for text in ("", "a", "bb")]
    assert "1 dropped: the reply is empty" in refusal(pairs_of, tmp_path, rows)


def test_rows_that_give_no_pair_count_under_max_dropped(tmp_path):
    rows = [
        {"prompt": f"q{n}", "responses": ["a", "b"], "scores": [1, int(n > 0)]} for n in range(4)
    ]
    for _ in ("making the pairs", "and with the pairs.jsonl that this left"):
        message = refusal(pairs_of, tmp_path, rows)
        assert "3 dropped: its prompt gave no pair" in message and "line 2" in message
    assert pairs_of(tmp_path, rows, "max_dropped=0.75") == [("a", "b")]


# --------------------------------------------------------------------------------------------------
# Tool calls in a column

CALLS = [CALL["function"], {"name": "weather", "arguments": {"city": "Lund"}}]


def calling(calls):
    wrapped = [{"type": "function", "function": call} for call in calls]
    return [said("assistant", "", tool_calls=wrapped)]


@pytest.mark.parametrize(
    ("reply", "taught"),
    [
        (json.dumps(CALLS), calling(CALLS)),
        (CALLS, calling(CALLS)),
        (json.dumps(CALL), calling(CALLS[:1])),
        ('{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}'),
    ],
)
def test_in_a_row_with_tools_a_reply_of_calls_is_left_to_the_template(reply, taught):
    row = {"prompt": "q", "tools": [WEATHER]}
    for layouts, columns, part in (
        (example_layout, {"answer": reply}, "completion"),
        (kto_layout, {"completion": reply, "label": True}, "completion"),
        (preference_layout, {"chosen": reply, "rejected": "No."}, "chosen"),
    ):
        assert laid_out([row | columns], layouts)[0][part] == taught


def test_without_tools_it_is_text_and_a_call_never_loses_a_field():
    row = {"prompt": "q", "completion": '{"name": "weather", "parameters": {"city": "Lund"}}'}
    assert laid_out([row], example_layout)[0]["completion"] == row["completion"]
    assert "name and arguments" in laid_out([row | {"tools": [WEATHER]}], example_layout)[0].dropped


# --------------------------------------------------------------------------------------------------
# Special tokens

STRAY = {"prompt": "<|start|>user\nHi", "completion": "a<|eot|>b"}
PLAIN = {"prompt": "Hi", "completion": "c"}
END, START, EOT = 0, 2, 3  # the ids of the test checkpoint's tokens


def test_a_special_token_in_a_reply_to_a_plain_prompt_stays_text(tmp_path):
    rows = [{"prompt": "q", "completion": "a<eos>b"}]
    [row] = chats_of(config(sft, tmp_path, rows, "task=lookup")).train
    assert row.replies == [[*b"a<eos>b", 256]]


def test_the_file_decides_whether_its_prompts_are_formatted(checkpoint, tmp_path):
    def first_row(rows):
        return chats_of(config(sft, tmp_path, rows, f"model={checkpoint('llama')}")).train[0]

    among_plain = first_row([STRAY, PLAIN])
    assert among_plain.prompt_ids.count(START) == 2  # the template's own two
    among_its_like = first_row([STRAY, STRAY, PLAIN])
    assert among_its_like.prompt_ids.count(START) == 1
    for row in (among_plain, among_its_like):
        assert EOT not in row.replies[0] and row.replies[0][-1] == END


def test_a_stored_run_keeps_its_rows_and_says_what_differs(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "has_row_rules", lambda folder: False)
    data = chats_of(config(sft, tmp_path, [STRAY, PLAIN], f"model={checkpoint('llama')}"))
    assert data.train[0].prompt_ids.count(START) == 1 and EOT in data.train[0].replies[0]
    assert "line 1" in data.differences[0]


# --------------------------------------------------------------------------------------------------
# Rows that are dropped


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({"history": [["a", "b"]]}, "history"),
        ({"system": "Be long."}, "system"),
        ({"tools": [{"title": "weather"}]}, "tools"),
    ],
)
def test_a_part_of_the_prompt_is_never_left_out_unasked(columns, name, tmp_path):
    rows = [{"prompt": [said("system", "Be brief."), said("user", "q")], "answer": "r"} | columns]
    advice = f"ignore_columns=[{name}]"
    assert advice in refusal(chats_of, config(sft, tmp_path, rows, "task=lookup"))
    assert len(chats_of(config(sft, tmp_path, rows, "task=lookup", advice)).train) == 1


def test_a_row_with_a_bad_level_is_dropped_and_counted(tmp_path, capsys):
    levels = [*range(5), "hard", *range(5, 11)]
    rows = [{"prompt": f"q{level}", "level": level} for level in levels]
    cfg = config(grpo, tmp_path, rows, "task=lookup", "curriculum_steps=2", VARIED)
    setup = grpo.read_setup(cfg, job_of(cfg))
    assert setup.levels == list(range(11))
    assert "1 dropped: level must be" in capsys.readouterr().err


def test_a_prompt_that_a_tiny_flow_model_cannot_follow_is_dropped(tmp_path):
    def read(count):
        rows = [{"prompt": "a dog barks"}] + [{"prompt": "one two"}] * count
        keys = DataKeys({"train": str(write_rows(tmp_path / "rows.jsonl", rows)), "eval": ""})
        keys.holds_out = False
        data = Data(keys, Reader(None, caption_layout))
        data.read_splits(["train"])
        check_words(SimpleNamespace(unknown_words=lambda text: parse_digits(text)[:0]), data)
        return [row["prompt"] for row in data.train]

    assert read(10) == ["one two"] * 10
    assert "line 1: the speech demo says two digits" in refusal(read, 2)
