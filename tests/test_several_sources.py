"""data=[A, B]: several sources, each with its own layout, cache entry and counts."""

import json
import os
from pathlib import Path

import pytest
import yaml
from helpers import SCRIPTS, arguments, chats_of, job_of, outcome, refusal, run, run_on, write_rows

import flow_dpo
import grpo
import kto
import lm_dpo
import plainloop
import sft
from plainloop.inputs import dataset
from plainloop.inputs.dpo_pairs import unpaired
from plainloop.inputs.given_rows import as_names
from plainloop.inputs.locations import fingerprint
from plainloop.inputs.pair_layouts import kto_layout
from plainloop.plumbing.config import load_config
from plainloop.plumbing.identity import keys_of

ALPACA = [{"instruction": f"q{n}", "output": f"a{n}"} for n in range(30)]
CHATS = [
    {"messages": [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"b{n}"}]}
    for n in range(20, 40)
]
PROMPTS = [{"prompt": f"p{n}", "answer": "1"} for n in range(4)]
PAIRS = [{"prompt": f"q{n}", "chosen": "good", "rejected": "bad"} for n in range(2)]
LOUDNESS = "def f(waveforms): return waveforms.abs().flatten(1).mean(1)"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def both(a, b, key="data"):
    write_rows(Path("a.jsonl"), a)
    write_rows(Path("b.jsonl"), b)
    return f"{key}=[a.jsonl, b.jsonl]"


def config(script, *words):
    return load_config(script.Config, arguments(script.__name__, "run", "warm_steps=0", *words))


def test_each_source_has_its_own_layout_and_counts(tmp_path, capsys):
    data = chats_of(config(sft, both(ALPACA, CHATS), "eval_every=0"))
    replies = [f"a{n}" for n in range(30)] + [f"b{n}" for n in range(20, 40)]
    assert [row["completion"] for row in data.train] == replies
    assert data.counts == {
        f"rows of data in {tmp_path}/a.jsonl": {"read": 30},
        f"rows of data in {tmp_path}/b.jsonl": {"read": 20},
    }
    log = capsys.readouterr().out
    assert "a.jsonl has 30 rows: prompt = instruction, reply = output" in log
    assert "b.jsonl has 20 rows: messages = messages" in log
    assert "b.jsonl: 20 to train on, 0 held out" in log


def test_a_prompt_is_held_out_from_every_file_that_has_it():
    asked_again = [{"instruction": f"q{n}", "output": f"a{n}"} for n in range(20, 40)]
    data = chats_of(config(sft, both(asked_again, CHATS), "eval_size=256"))
    held = [row["completion"] for row in data.held_out]
    assert held and held == [side + one[1:] for side in "ab" for one in held if one[0] == "a"]
    assert len(data.train) == 40 - len(held)


def test_two_files_train_as_one_of_their_rows_would_and_may_move(tmp_path):
    words = both(ALPACA[:20], ALPACA[20:])
    run("sft", "one", f"data={write_rows(Path('all.jsonl'), ALPACA)}", "warm_steps=0")
    run("sft", "two", words, "warm_steps=0", "steps=2")
    swapped = refusal(run, "sft", "two", "data=[b.jsonl,a.jsonl]", "warm_steps=0")
    assert "a run with a different data" in swapped
    os.rename("b.jsonl", "c.jsonl")
    run("sft", "two", "data=[a.jsonl,c.jsonl]", "warm_steps=0")
    one, two = outcome(Path("one")), outcome(Path("two"))
    assert one["model.safetensors"] == two["model.safetensors"]
    assert [counts["read"] for counts in two["rows"].values()] == [20, 10]

    names = [f"{tmp_path}/a.jsonl", f"{tmp_path}/c.jsonl"]
    assert yaml.safe_load(Path("two/config.yaml").read_text())["data"] == names
    assert plainloop.run("sft", "two", mode="eval")["loss"] == pytest.approx(one["after"]["loss"])
    scored = json.loads(Path("two/eval.json").read_text())
    assert scored["data"] == f"held out from {names[0]} and {names[1]}"
    write_rows(Path("c.jsonl"), ALPACA[21:])
    assert "different data" in refusal(plainloop.run, "sft", "two")


def test_only_the_source_that_changed_is_encoded_again(monkeypatch):
    chats_of(config(sft, both(ALPACA, CHATS)))
    encoded = []
    finish = dataset.Data.finish
    monkeypatch.setattr(dataset.Data, "finish", lambda *args: encoded.append(1) or finish(*args))
    chats_of(config(sft, both(ALPACA, CHATS[:7])))
    assert len(encoded) == 7


def test_a_large_good_file_does_not_hide_a_broken_one():
    broken = [ALPACA[0], {"instruction": "q", "output": ""}]
    message = refusal(chats_of, config(sft, both(ALPACA, broken)))
    assert "b.jsonl, 1 dropped: the reply is empty" in message and "max_dropped=0.5" in message

    good = [{"prompt": f"p{n}", "answer": "7"} for n in range(30)]
    for rows in ([{"prompt": "x"}], [{"prompt": "x", "answer": {"a": 1}}]):
        cfg = config(grpo, both(good, rows), "rewards=answer")
        assert "b.jsonl, line 1" in refusal(grpo.read_setup, cfg, job_of(cfg))


def test_a_column_is_judged_in_each_source():
    notes = [row | {"file": "notes"} for row in ALPACA]
    pictures = [row | {"file": "cat.png"} for row in CHATS]
    message = refusal(chats_of, config(sft, both(notes, pictures)))
    assert "b.jsonl is usable" in message and "would not see the column file" in message


def test_eval_data_may_be_several_too():
    write_rows(Path("train.jsonl"), ALPACA[5:10])
    words = ["data=train.jsonl", both(ALPACA[:2], CHATS[:1], "eval_data")]
    assert [row["completion"] for row in chats_of(config(sft, *words)).held_out] == [
        "a0",
        "a1",
        "b20",
    ]
    assert len(chats_of(config(sft, *words, "mode=sample")).held_out) == 3


@pytest.mark.parametrize("name", ["[a]", "[a,b]", "[a].jsonl", "a,b.jsonl", "a[1], b.jsonl"])
def test_a_real_name_may_have_brackets_and_commas(name, tmp_path):
    write_rows(Path(name), ALPACA)
    assert config(sft, f"data={name}").data == str(tmp_path / name)
    write_rows(Path("z.jsonl"), CHATS)
    data = chats_of(config(sft, f'data=["{name}", z.jsonl]', "eval_every=0"))
    assert len(data.train) == 50


def test_a_list_of_one_is_that_one(tmp_path):
    words = both(ALPACA, CHATS)
    cfg = load_config(sft.Config, ["sft_char", "data=[a.jsonl]"])
    assert (cfg.data, cfg.out_dir) == (f"{tmp_path}/a.jsonl", "runs/sft_char-data=a.jsonl")
    assert keys_of(cfg)["data"] == fingerprint("a.jsonl")
    cfg = load_config(sft.Config, ["sft_char", words])
    assert cfg.out_dir == "runs/sft_char-data=a.jsonl+b.jsonl"
    assert keys_of(cfg)["data"] == [fingerprint("a.jsonl"), fingerprint("b.jsonl")]


def test_a_config_file_names_sources_beside_itself(tmp_path, monkeypatch):
    both(ALPACA, CHATS)
    Path("job.yaml").write_text("data:\n  - a.jsonl\n  - b.jsonl\n")
    monkeypatch.chdir(tmp_path.parent)
    cfg = load_config(sft.Config, [f"{tmp_path}/job.yaml"])
    assert cfg.data == [f"{tmp_path}/a.jsonl", f"{tmp_path}/b.jsonl"]


def test_from_python_a_list_of_rows_is_still_rows():
    rows = as_names(ALPACA, "data")
    assert len(rows.read_text().splitlines()) == 30
    assert as_names(["a.csv", Path("b.csv"), ALPACA], "data") == ["a.csv", Path("b.csv"), rows]
    for mistaken in ([], ["stray", *ALPACA], [row["messages"] for row in CHATS]):
        assert isinstance(as_names(mistaken, "data"), Path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data=[a.jsonl,./a.jsonl]"], "a.jsonl is named twice"),
        (["data=[a.jsonl,'*.jsonl']"], "a.jsonl is named twice"),
        (["data=[a.jsonl,gone.jsonl]"], "data: no file is named by gone.jsonl"),
        (["data=[a.jsonl,'']"], "data: name 2 of the list is empty"),
        (["data=[a.jsonl,[b.jsonl]]"], "data must be text"),
        (["data=a.jsonl,b.jsonl"], "For several, write data=[A,B]"),
        (["data=[a.jsonl,", "b.jsonl]"], "put quotes around a list that has spaces"),
        (["data=[a.jsonl,run]"], "the run's logs would be read as data"),
    ],
)
def test_a_bad_list_is_refused(words, message):
    both(ALPACA, CHATS)
    assert message in refusal(lambda: chats_of(config(sft, *words)))


@pytest.mark.parametrize(
    ("other", "contents"),
    [
        (PROMPTS, "prompts alone"),
        ([pair | {"weight": 2} for pair in PAIRS], "preferences with a weight"),
        ([{"prompt": "p", "responses": ["a", "b"], "scores": [1, 0]}], "replies with scores"),
    ],
)
def test_sources_that_make_pairs_in_other_ways_are_refused(other, contents, tmp_path):
    job = job_of(config(lm_dpo, both(PAIRS, other), "eval_every=0"))
    expected = f"a.jsonl has preferences, but {tmp_path}/b.jsonl has {contents}"
    assert expected in refusal(job.read_preferences)


def test_tied_replies_count_against_their_own_file():
    good = [{"prompt": f"p{n}", "responses": ["a", "b"], "scores": [1, 0]} for n in range(30)]
    tied = [{"prompt": f"t{n}", "responses": ["a", "b"], "scores": [n, 0]} for n in range(2)]
    job = job_of(config(lm_dpo, both(good, tied), "eval_every=0"))
    job.read_preferences()
    message = refusal(job.training_pairs, None)
    assert "b.jsonl, 1 dropped: its prompt gave no pair" in message


def test_kto_mixes_pairs_and_labelled_replies():
    labelled = [{"prompt": "p", "completion": "no", "label": False}]
    job = job_of(config(kto, both(labelled, PAIRS), "eval_every=0"))
    rows = unpaired(job.read_preferences(kto_layout).train)
    read = [(job.tokenizer.decode(*row.replies), row["label"]) for row in rows]
    assert read == [("no", False), *[("good", True), ("bad", False)] * 2]


def test_a_flow_script_mixes_a_folder_of_captions_and_a_file():
    Path("clips").mkdir()
    write_rows(Path("clips/train_metadata.jsonl"), [{"caption": "a beep"}])
    write_rows(Path("clips/test_metadata.jsonl"), [{"caption": "a hiss"}])
    write_rows(Path("more.jsonl"), [{"prompt": "a buzz"}])
    data, _ = job_of(config(flow_dpo, "data=[clips,more.jsonl]")).read_prompts()
    assert [row["prompt"] for row in data.train] == ["a beep", "a buzz"]
    assert [row["prompt"] for row in data.held_out] == ["a hiss"]


@pytest.mark.slow
@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "sft"])
def test_every_script_trains_on_two_sources(script):
    words = [both(PROMPTS, [{"question": f"q{n}", "answer": "2"} for n in range(3)])]
    if script.startswith("flow"):
        Path("loudness.py").write_text(LOUDNESS)
        captions = both([{"prompt": "a beep"}] * 4, [{"caption": "a hiss"}] * 3)
        words = [captions, "rewards=loudness.py:f"]
    run(script, "run", *words, "steps=1", "eval_every=0", "warm_steps=1")
    counts = json.loads(Path("run/report.json").read_text())["rows"]
    assert [counts[name]["read"] for name in counts if name.startswith("rows of data")] == [4, 3]


@pytest.mark.slow
def test_two_ranks_read_two_sources_as_one_does(tmp_path):
    both(ALPACA, CHATS)
    words = [f"data=[{tmp_path}/a.jsonl,{tmp_path}/b.jsonl]", "warm_steps=0", "steps=2"]
    run_on(2, "sft", tmp_path / "two", *words)
    run("sft", "one", *words)
    one, two = outcome(Path("one")), outcome(Path("two"))
    assert two["rows"] == one["rows"]
    assert two["after"]["loss"] == pytest.approx(one["after"]["loss"], rel=1e-4)


def test_replies_to_one_prompt_as_text_and_as_a_message_form_one_pool():
    as_text = [{"prompt": "q", "response": "good", "score": 1}]
    as_message = [{"messages": [{"role": "user", "content": "q"}], "response": "bad", "score": 0}]
    job = job_of(config(lm_dpo, both(as_text, as_message), "eval_every=0", "mode=train"))
    job.read_preferences()
    Path("run").mkdir(exist_ok=True)
    [pair] = job.training_pairs(None)
    assert (pair["chosen"], pair["rejected"]) == ("good", "bad")
