"""Rows are encoded once and kept on disk, and data sets come by name or from Python."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from helpers import arguments, call, chats_of, logged, outcome, refusal, run, write_rows

import plainloop
import sft
from plainloop.inputs import cache, sft_examples
from plainloop.inputs.row import Row
from plainloop.plumbing import folder as folders

ROWS = [{"prompt": f"the cat {i}", "completion": "sat"} for i in range(20)]


@pytest.fixture(autouse=True)
def encoded(tmp_path, monkeypatch):
    """The rows that have been encoded, with an empty cache to begin with."""
    monkeypatch.setenv("PLAINLOOP_CACHE", str(tmp_path / "cache"))
    seen, encode = [], sft_examples.encode_example
    monkeypatch.setattr(
        sft_examples, "encode_example", lambda e, row: seen.append(row) or encode(e, row)
    )
    return seen


def test_a_resume_an_evaluation_and_a_second_run_encode_nothing(encoded, tmp_path):
    data = f"data={write_rows(tmp_path / 'rows.jsonl', ROWS)}"
    run("sft", tmp_path / "a", data)
    run("sft", tmp_path / "a", data, "steps=5")
    call("sft", tmp_path / "a", "mode=eval")
    run("sft", tmp_path / "b", data, "lr=0.001", "seed=1")
    assert len(encoded) == len(ROWS)


@pytest.mark.slow
def test_a_changed_file_tokenizer_template_or_key_is_encoded_again(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    seen = []

    def is_new(**keys):
        cfg = sft.Config(model=str(model), data=str(data), out_dir=f"{tmp_path}/run", **keys)
        row = chats_of(cfg).train[0]
        seen.append([row.prompt_ids, row.replies])
        return seen.count(seen[-1]) == 1

    assert is_new() and not is_new()
    assert (
        is_new(system_prompt="a") and is_new(chat="false") and is_new(prompt_template="{prompt}!")
    )
    assert is_new(completion_template="{prompt}") and is_new(
        max_length=len(seen[0][0]) + 1, max_dropped=1
    )
    write_rows(data, [row | {"completion": "mat"} for row in ROWS])
    assert is_new()
    template = model / "chat_template.jinja"
    template.write_text("Note. " + template.read_text())
    assert is_new()
    settings = json.loads((model / "tokenizer.json").read_text())
    settings["model"]["merges"] = []
    (model / "tokenizer.json").write_text(json.dumps(settings))
    assert is_new()


def cached(prepare):
    rows = (Row(row, "here") for row in ROWS)
    return cache.cached("recipe", rows, prepare, lambda row: row["prompt"])


def test_an_interruption_or_a_full_disk_leaves_no_entry(tmp_path, monkeypatch):
    def interrupted(row):
        raise KeyboardInterrupt

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(KeyboardInterrupt):
        cached(interrupted)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "PLAINLOOP_CACHE" in refusal(cached, lambda row: row)
    assert not list(tmp_path.glob("cache/rows/*"))
    assert list(cached(lambda row: row)) == ROWS


def test_a_run_that_is_overtaken_while_it_writes_reads_the_others_entry(tmp_path):
    def overtaken(row):
        cached(lambda row: row)
        return row

    assert list(cached(overtaken)) == ROWS and len(list(tmp_path.glob("cache/rows/*"))) == 1


@pytest.mark.slow
def test_a_data_set_by_name_a_list_and_a_dataset_give_the_files_run(tmp_path):
    import datasets

    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/test.jsonl", ROWS[:3])
    file = write_rows(tmp_path / "set/train.jsonl", ROWS)
    run("sft", tmp_path / "file", f"data={file}")
    for n, name in enumerate(["", ":train", ":default:train"]):
        run("sft", tmp_path / str(n), f"data=hub:{tmp_path}/set{name}")
        assert outcome(tmp_path / str(n)) == outcome(tmp_path / "file")
    assert "nosuch" in refusal(run, "sft", tmp_path / "x", f"data=hub:{tmp_path}/set:nosuch")

    config, *words = arguments("sft", "")
    keys = dict(word.split("=") for word in words)
    for name, rows in (("list", ROWS), ("dataset", datasets.Dataset.from_list(ROWS))):
        plainloop.run("sft", config, **keys | {"data": rows, "out_dir": tmp_path / name})
        assert logged(tmp_path / name, "loss") == logged(tmp_path / "file", "loss")


@pytest.mark.slow
def test_a_run_keeps_to_the_revision_that_it_began_with(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    commits = {"old": ROWS, "new": ROWS[::-1]}
    newest = SimpleNamespace(sha="old")
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name: newest)

    def load_dataset(*name, revision, split=None, **options):
        rows = datasets.Dataset.from_list(commits[revision])
        return rows if split else datasets.DatasetDict(train=rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for name, steps, newest.sha in (("whole", 4, "old"), ("run", 2, "old"), ("run", 4, "new")):  # noqa: B007, B020
        folders.newest_commit.cache_clear()
        shutil.rmtree(tmp_path / "cache/rows", ignore_errors=True)
        run("sft", tmp_path / name, "data=hub:lab/rows", f"steps={steps}")
    folders.newest_commit.cache_clear()
    assert logged(tmp_path / "run", "loss") == logged(tmp_path / "whole", "loss")
