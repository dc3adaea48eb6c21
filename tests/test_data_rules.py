"""The three rules of docs/data.md: one layout, unusable rows, and the header."""

import csv
import json

import pytest
from helpers import (
    arguments,
    call,
    chats_of,
    job_of,
    lines,
    outcome,
    read_rows,
    refusal,
    run,
    write_rows,
)
from test_chat import WITH_TOOLS, prepared, said  # noqa: F401
from test_faults import saved, taught
from test_rewards import reward_key

import grpo
import kto
import lm_dpo
import sft
from plainloop.inputs import source
from plainloop.inputs.dataset import Reader
from plainloop.inputs.locations import fingerprint
from plainloop.inputs.pair_layouts import kto_layout
from plainloop.models.tokenizer import CharTokenizer
from plainloop.plumbing.config import load_config

# ruff: noqa: F811

ROWS = [{"prompt": f"q{n}", "response": f"r{n}"} for n in range(20)]
REPLIES = [row["response"] for row in ROWS]
CHAT = [said("user", "q"), said("assistant", "a")]
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}


def data_for(script, tmp_path, rows, *words):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    words = arguments(script.__name__, tmp_path / "run", f"data={path}", "eval_every=0", *words)
    cfg = load_config(script.Config, words)
    if script is sft:
        return chats_of(cfg)
    job = job_of(cfg)
    if script is grpo:
        return job.read_problems(None, cfg.inject_gold)[0]
    return job.read_preferences(kto_layout) if script is kto else job.read_preferences()


# --------------------------------------------------------------------------------------------------
# A file has one layout


@pytest.mark.parametrize(
    ("script", "row", "printed"),
    [
        (
            sft,
            {"instruction": "a", "input": "b", "output": "c"},
            "prompt = instruction + input, reply = output",
        ),
        (
            sft,
            {"System": "s", "query": "a", "answer": 1},
            "prompt = system + query, reply = answer",
        ),
        (sft, {"messages": CHAT}, "messages = messages"),
        (sft, {"messages": CHAT[:1], "answer": "a"}, "prompt = messages, reply = answer"),
        (sft, {"text": "abc"}, "text = text"),
        (sft, PAIR, "prompt = prompt, reply = chosen"),
        (grpo, {"problem": "q", "solution": "4"}, "prompt = problem, answer = solution"),
        (grpo, {"messages": CHAT}, "prompt = messages, answer = messages"),
        (
            grpo,
            {"prompt": "q", "reward_model": {"ground_truth": 4}},
            "prompt = prompt, answer = reward_model",
        ),
        (
            lm_dpo,
            PAIR | {"weight": 2},
            "prompt = prompt, chosen = chosen, rejected = rejected, weight = weight",
        ),
        (
            lm_dpo,
            {"query": "q", "response": "a", "rejected_response": "b"},
            "prompt = query, chosen = response, rejected = rejected_response",
        ),
        (
            lm_dpo,
            {"prompt": "q", "completion": "a", "reward": 1},
            "prompt = prompt, responses = completion, scores = reward",
        ),
        (
            kto,
            {"messages": CHAT, "kto_tag": True},
            "prompt = messages, reply = messages, label = kto_tag",
        ),
    ],
)
def test_the_layout_is_printed_also_when_the_rows_are_cached(
    script, row, printed, tmp_path, capsys
):
    for _ in range(2):
        assert len(data_for(script, tmp_path, [row]).train) == 1
        shown = capsys.readouterr()
        assert f"data: {printed}\n" in shown.out and "nothing reads" not in shown.err


def test_the_columns_that_keys_name_are_printed(tmp_path, capsys):
    words = ["prompt_template={story} {ask}", "answer_column=gold.0"]
    data_for(sft, tmp_path, [{"story": "s", "ask": "a", "gold": ["x", "y"]}], *words)
    assert "data: prompt = story + ask, reply = gold.0\n" in capsys.readouterr().out


@pytest.mark.parametrize("gap", [{"response": ""}, {"response": None}, {}])
@pytest.mark.parametrize("place", [0, 20])
def test_no_column_stands_in_for_a_blank_cell(gap, place, tmp_path):
    rows = [row | {"answer": "zz"} for row in ROWS]
    rows.insert(place, {"prompt": "q", "answer": "zz"} | gap)
    assert taught(tmp_path, rows) == REPLIES


def test_nor_for_a_conversation_that_lacks_its_reply(tmp_path):
    chats = [[said("user", row["prompt"]), said("assistant", row["response"])] for row in ROWS]
    rows = [{"messages": chat, "answer": "zz"} for chat in [CHAT[:1], *chats]]
    assert taught(tmp_path, rows) == REPLIES


@pytest.mark.parametrize("stray", [PAIR, {"prompt": "q", "completion": "a"}, {"messages": CHAT}])
def test_a_stray_row_does_not_choose_the_layout_in_jsonl_or_in_a_table(stray, tmp_path):
    assert taught(tmp_path, [stray, *ROWS]) == REPLIES
    with (tmp_path / "all.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(ROWS[0] | stray))
        table.writeheader()
        table.writerows([stray, *ROWS])
    assert taught(tmp_path, tmp_path / "all.csv") == REPLIES


def test_a_column_that_is_left_empty_is_no_column(tmp_path):
    assert taught(tmp_path, "question,response,answer\nq,,a\n") == ["a"]


def test_what_belongs_to_a_prompt_is_read_however_late_it_first_appears(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FIRST_ROWS", 2)
    rows = [{"instruction": "q", "output": "a"}] * 2
    rows.append(rows[0] | {"input": "more", "system": "s"})
    prompt = data_for(sft, tmp_path, rows).train[2]["prompt"]
    assert prompt == [said("system", "s"), said("user", "q\n\nmore")]


def test_shards_share_one_layout_and_eval_data_has_its_own(tmp_path, capsys):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/0.jsonl", ROWS)
    other = write_rows(tmp_path / "set/1.jsonl", [{"question": "q", "answer": "a"}])
    assert taught(tmp_path, tmp_path / "set", f"eval_data={other}") == REPLIES
    shown = capsys.readouterr()
    assert "1.jsonl, line 1" in shown.err and "eval_data: prompt = question" in shown.out


def test_a_tasks_rows_have_one_layout_too(tmp_path, capsys):
    rows = [*ROWS, {"question": "q", "answer": "a"}]
    code = f"from plainloop.tasks.spelling import demonstration\ndef rows(split): return {rows}"
    task = saved(tmp_path / "task.py", code)
    cfg = grpo.Config(task=str(task), out_dir=f"{tmp_path}/run")
    assert len(job_of(cfg).read(Reader(job_of(cfg).task)).train) == len(ROWS)
    assert "train row 21" in capsys.readouterr().err


def test_rewards_get_every_column_whatever_the_layout_reads(tmp_path):
    code = """
        def f(prompts, question, solution, answer, Notes):
            assert (prompts, answer, Notes) == (question, solution, ["n"] * 8)
            return list(range(8))
    """
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "q", "solution": "4", "Notes": "n"}])
    run("grpo", tmp_path / "run", f"data={data}", reward_key(tmp_path, code), "steps=1")


@pytest.mark.slow
def test_a_cell_is_the_files_text_also_through_datasets(tmp_path):
    (tmp_path / "set").mkdir()
    saved(tmp_path / "set/train.csv", "prompt,completion\na,02100\nb,3.10\nc,NA\n")
    assert taught(tmp_path, [], f"data=hub:{tmp_path}/set") == ["02100", "3.10", "NA"]


# --------------------------------------------------------------------------------------------------
# A row that cannot be used as written is dropped and counted

UNUSABLE = [
    (sft, ROWS[0], {"prompt": " "}, "prompt is empty"),
    (sft, ROWS[0], {"response": ["a", "b"]}, "the reply is a list"),
    (sft, ROWS[0], {"label": "bad"}, "for kto.py"),
    (sft, ROWS[0], {"image": "fig.png"}, "ignore_columns=[image]"),
    (sft, ROWS[0], {"choices": ["a", "b"]}, "would not see the column choices"),
    (sft, ROWS[0], {"chat_template_kwargs": "on"}, "chat_template_kwargs must be"),
    (sft, ROWS[0], {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
    (sft, ROWS[0], {"Prompt": "again"}, "appears twice"),
    (sft, ROWS[0], {"prompt": "\ud83d"}, "not valid Unicode"),
    (sft, {"messages": CHAT}, {"messages": CHAT[:1]}, "no reply to teach"),
    (sft, {"messages": CHAT}, {"messages": [{"role": "user"}]}, "role and content"),
    (sft, {"messages": CHAT}, {"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "weight"),
    (sft, {"messages": CHAT}, {"messages": [said("user", " "), CHAT[1]]}, "no text of the user's"),
    (sft, {"messages": CHAT}, {"history": [["hi", "ok"]]}, "would not see history"),
    (sft, {"messages": CHAT}, {"system": [{"type": "image"}]}, "system has a message that is not"),
    (sft, ROWS[0], {"prompt": " ", "system": "Be brief."}, "no text of the user's"),
    (sft, ROWS[0], {"history": [["hi", None]]}, "history is null"),
    (lm_dpo, PAIR, {"chosen": CHAT}, "do not answer the same prompt"),
    (lm_dpo, PAIR, {"chosen": CHAT[1:], "rejected": CHAT}, "do not answer the same prompt"),
    (lm_dpo, PAIR, {"chosen": [CHAT[1], *CHAT]}, "the prompt is plain text"),
    (
        lm_dpo,
        PAIR,
        {"prompt": CHAT[:1], "chosen": [CHAT[1] | {"weight": 0}]},
        "no token in the loss",
    ),
    (sft, ROWS[0], {"response": [CHAT[1], *CHAT]}, "the prompt is plain text"),
    (grpo, {"prompt": "q", "answer": 1}, {"answer": None}, "the answer is empty"),
    (lm_dpo, PAIR, {"rejected": None}, "a reply is empty"),
    (lm_dpo, PAIR, {"weight": 2}, "weight is given here"),
    (lm_dpo, PAIR | {"weight": 1}, {"weight": "heavy"}, "'heavy'"),
    (lm_dpo, {"prompt": "q", "response": "a", "score": 1}, {"score": ""}, "score must be"),
    (kto, {"prompt": "q", "completion": "a", "label": 1}, {"label": "maybe"}, "neither good"),
]


@pytest.mark.parametrize(("script", "good", "damage", "cause"), UNUSABLE)
def test_one_is_dropped_many_refuse_the_file_and_no_key_keeps_them(
    script, good, damage, cause, tmp_path, capsys
):
    words = ["rewards={answer: 1}"] if script is grpo else []
    bad = good | damage
    data = data_for(script, tmp_path, [good] * 9 + [bad] + [good] * 10, *words)
    [warning] = capsys.readouterr().err.splitlines()
    assert len(data.train) == 19 and cause in warning and "rows.jsonl, line 10" in warning
    assert list(data.counts["rows of data"].values()) == [20, 1]

    rows = [good] * 19 + [bad]
    message = refusal(data_for, script, tmp_path, rows, *words, "max_dropped=0.04")
    assert cause in message and "rows.jsonl, line 20" in message and "max_dropped=0.05" in message
    for enough in (0.05, 1):
        assert len(data_for(script, tmp_path, rows, *words, f"max_dropped={enough}").train) == 19


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.jsonl", '{"prompt": "cut short", "resp', "not JSON"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "appears twice"),
        ("a.jsonl", '"text"', "expected an object"),
        ("a.jsonl", "[INFO] done", "not JSON"),
        ("a.csv", "one, two,3", "3 cells under 2 columns"),
        ("a.csv", "Total: 20", "1 cells under 2 columns"),
        ("a.csv", "caf\udce9,2", "UTF-8"),
    ],
)
def test_a_line_that_cannot_be_read_is_dropped(name, line, cause, tmp_path, capsys):
    written = list(map(json.dumps, ROWS))
    if name == "a.csv":
        written = ["prompt,response", *(",".join(row.values()) for row in ROWS)]
    written.insert(9, line)
    (tmp_path / name).write_text("\n".join(written), "utf-8", "surrogateescape")
    assert taught(tmp_path, tmp_path / name) == REPLIES
    assert cause in (warning := capsys.readouterr().err) and f"{name}, line 10" in warning
    assert read_rows(tmp_path / name)[-1].where.endswith(f"line {len(written)}")


@pytest.mark.parametrize("place", [0, 7])
def test_only_the_row_that_names_a_picture_is_dropped(place, tmp_path):
    rows = [row | {"url": "page.html"} for row in ROWS]
    rows[place]["url"] = "cat.png"
    assert taught(tmp_path, rows) == REPLIES[:place] + REPLIES[place + 1 :]


def first_row_shown(script, tmp_path, row, *words):
    data = data_for(script, tmp_path, [row], *words)
    [row] = data.train
    return bytes(row.prompt_ids).decode(), [bytes(ids[:-1]).decode() for ids in row.replies]


def test_a_system_column_may_be_parts_of_text(tmp_path):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    shown = [first_row_shown(sft, tmp_path, ROWS[0] | {"system": s}) for s in (parts, "Be brief.")]
    assert shown[0] == shown[1] and "Be brief." in shown[0][0]


def test_an_input_that_is_a_mapping_is_shown_as_json(tmp_path):
    row = {"instruction": "q", "input": {"ok": True, "x": None}, "output": "a"}
    assert first_row_shown(sft, tmp_path, row) == ('q\n\n{"ok": true, "x": null}', ["a"])


@pytest.mark.parametrize(
    "reply", [{"from": "gpt", "value": "4"}, said("assistant", [{"type": "text", "text": "4"}])]
)
def test_a_completion_in_any_spelling_of_messages_is_an_answer(reply, tmp_path):
    data = data_for(
        grpo, tmp_path, [{"messages": CHAT[:1], "completion": [reply]}], "rewards=answer"
    )
    assert data.train[0]["answer"] == "4"


def test_ignoring_a_rows_weight_does_not_teach_a_turn_of_weight_0(tmp_path):
    chat = [CHAT[0], said("assistant", "BAD", weight=0), *CHAT]
    row = {"weight": 2, "messages": chat}
    [row] = data_for(sft, tmp_path, [row], "ignore_columns=[weight]").train
    assert bytes(row.replies[0][:-1]).strip() == b"a" and b"BAD" in bytes(row.prompt_ids)


def test_a_file_with_no_usable_row_is_refused_at_any_max_dropped(tmp_path):
    rows = [{"prompt": "q", "completion": "a", "label": False}]
    assert "for kto.py" in refusal(taught, tmp_path, rows, "max_dropped=1")
    path = saved(tmp_path / "a.jsonl", "{'prompt': 'q'}\n")
    assert "a.jsonl, line 1: not JSON" in refusal(taught, tmp_path, path, "max_dropped=1")


def test_rows_that_differ_only_in_the_bad_value_make_one_line(tmp_path, capsys):
    rows = [PAIR | {"weight": weight} for weight in (1, "a", "b", "c")]
    data_for(lm_dpo, tmp_path, rows, "max_dropped=1")
    [warning] = capsys.readouterr().err.splitlines()
    assert "3 dropped" in warning and "line 2: 'a'" in warning


def test_a_row_with_no_prompt_does_not_change_which_are_held_out(tmp_path):
    clean, damaged = (
        data_for(sft, tmp_path, rows, "eval_every=1").held_out for rows in (ROWS, [{}, *ROWS])
    )
    assert clean == damaged and len(clean) == 2


def test_a_cut_is_a_loss_unless_max_length_was_set(tmp_path, monkeypatch):
    rows = [{"prompt": "q", "completion": "a" * 1100}]
    assert "set max_length" in refusal(data_for, sft, tmp_path, rows)
    data = data_for(sft, tmp_path, rows, "max_length=1024")
    assert data.counts["rows of data"] == {"read": 1, "cut to max_length=1024": 1}
    config = saved(tmp_path / "c.yaml", f"max_length: 9\nout_dir: {tmp_path}/run")
    assert load_config(sft.Config, [str(config)]).cuts_on_purpose

    monkeypatch.setattr(CharTokenizer, "context", 500)
    assert "the model's context" in refusal(data_for, sft, tmp_path, rows, "max_length=600")


def test_a_call_that_the_template_loses_is_noticed_though_its_name_is_said(prepared, monkeypatch):
    def without_calls(self, messages, open_reply, arguments):
        return "<eos>".join(message["content"] for message in messages) + "<eos>"

    monkeypatch.setattr(CharTokenizer, "render", without_calls)
    chat = [said("user", "The weather?"), *WITH_TOOLS[1:], said("assistant", "Wet.")]
    assert "leaves out its tool_calls" in refusal(prepared, sft, [{"messages": chat}])


# --------------------------------------------------------------------------------------------------
# The header is the first line that is as wide as the table

TABLE = "sentence,kind,note\nIs it?,question,\nIt is.,text,sure\nGo.,prompt,\n"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title", ["", "\n\n", "Question\n", "Our questions,,\n,,\n", '"prompt, final"\n\nBy Ann\nv2\n']
)
def test_the_header_is_found_by_its_width_and_not_by_its_words(title, delimiter, tmp_path):
    path = saved(tmp_path / "a.csv", (title + TABLE).replace(",", delimiter))
    rows = read_rows(path)
    assert [row["kind"] for row in rows] == ["question", "text", "prompt"]
    assert rows[0].where.endswith(f"line {title.count(chr(10)) + 2}")


@pytest.mark.parametrize(
    ("name", "text", "cells"),
    [
        ("a.csv", "Title,,\n,ask,x\n0,a,1\n1,b,2\n", "a b"),
        ("a.csv", ",Title,\n,ask,x\n,a,1\n,b,2\n", "a b"),
        ("a.csv", "Title,\nask,x\na,\nb,\n", "a b"),
        ("a.csv", "Made,today\nask,x,y\na,1,2\nb,1,2\n", "a b"),
        ("a.csv", "ask;x\na;1,5\nb;2,5\n", "a b"),
        ("a.csv", 'ask\n"a,1"\nb;2\nquestion\n', "a,1 b;2 question"),
        ("a.tsv", "ask\na,1\nb,2\n", "a,1 b,2"),
    ],
)
def test_tables_whose_width_is_less_plain(name, text, cells, tmp_path):
    assert [row["ask"] for row in read_rows(saved(tmp_path / name, text))] == cells.split()


def test_a_header_with_no_known_name_is_shown_with_the_key_to_set(tmp_path):
    message = refusal(taught, tmp_path, TABLE)
    assert "sentence, kind, note" in message and "header" in message
    assert "prompt_template" in message
    words = ["prompt_template={sentence}", "answer_column=kind"]
    assert taught(tmp_path, TABLE, *words) == ["question", "text", "prompt"]


# --------------------------------------------------------------------------------------------------
# A run that was stored before the rules


def stored(folder, data, *words):
    """A run of two steps on clean rows, whose record is made to say that it had `data`."""
    clean = write_rows(folder.with_name("clean.jsonl"), ROWS)
    run("sft", folder, f"data={clean}", "steps=2", *words)
    record = json.loads((folder / "run.json").read_text())
    del record["row_rules"]
    record["keys"]["data"] = fingerprint(data)
    (folder / "run.json").write_text(json.dumps(record))
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace(str(clean), str(data)))
    return folder


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"prompt": None, "question": "q"}, "read as prompt = question"),
        ({"response": "", "answer": "r"}, "reply = answer"),
        ({"label": False}, "for kto.py"),
        ({"image": "fig.png"}, "the column image"),
    ],
)
def test_it_is_evaluated_on_its_own_rows_and_says_why_it_cannot_go_on(change, told, tmp_path):
    whole = run("sft", tmp_path / "whole", f"data={write_rows(tmp_path / 'w.jsonl', ROWS)}").folder
    held = {one["prompt"] for one in lines(whole / "samples.jsonl") if one["split"] == "eval"}
    rows = [dict(row) for row in ROWS]
    for row in rows:
        if row["prompt"] in held:
            row |= change | ({"question": row["prompt"]} if "question" in change else {})
    folder = stored(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows))

    call("sft", folder, "mode=eval")
    assert {one["prompt"] for one in lines(folder / "eval_samples.jsonl")} == held
    call("sft", folder, "mode=export")
    for _ in range(2):  # the first attempt does not make it a new run
        message = refusal(call, "sft", folder, "steps=4")
        assert "cannot go on" in message and told in message and "rows.jsonl, line" in message
        assert "goes on from there" not in message


def test_it_goes_on_if_its_rows_are_the_same_even_under_a_title_as_wide_as_its_table(tmp_path):
    blank = ROWS[0] | {"response": ""}
    body = "".join(f"{row['prompt']},{row['response']}\n" for row in [*ROWS, blank])
    data = saved(tmp_path / "rows.csv", "Made by,Ann\nprompt,response\n" + body)
    call("sft", stored(tmp_path / "run", data), "steps=4")
    run("sft", tmp_path / "whole", f"data={tmp_path}/clean.jsonl")
    weights = [outcome(tmp_path / name)["model.safetensors"] for name in ("run", "whole")]
    assert weights[0] == weights[1]


@pytest.mark.slow
def test_a_row_longer_than_the_context_is_dropped_unless_max_length_cuts_it(checkpoint, tmp_path):
    rows = [{"prompt": f"q{n}", "completion": "x y " * (200 if n == 0 else 1)} for n in range(20)]
    words = [f"model={checkpoint('llama')}", f"data={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    words += ["eval_every=0", f"out_dir={tmp_path}/run"]
    assert len(chats_of(load_config(sft.Config, words)).train) == 19
    assert len(chats_of(load_config(sft.Config, [*words, "max_length=128"])).train) == 20
