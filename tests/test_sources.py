"""A run reads the rows that its source holds, and the cache of them looks after itself."""

import csv
import json
import os
import shutil

import pytest
from helpers import arguments, chats_of, job_of, read_rows, refusal, write_rows

import sft
from plainloop.inputs import cache, cache_folders, file_formats, given_rows, sft_examples
from plainloop.inputs.locations import fingerprint
from plainloop.inputs.row import Row
from plainloop.plumbing.config import load_config

ROWS = [{"prompt": f"q{n}", "completion": f"r{n}"} for n in range(5)]
OTHERS = [row | {"completion": row["completion"].upper()} for row in ROWS]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINLOOP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return datasets


def config(tmp_path, data):
    words = arguments("sft", tmp_path / "run", f"data={data}", "eval_every=0")
    return load_config(sft.Config, words)


def hub_rows(name):
    return list(file_formats.read_hub_rows(name, "data", "", ()))


def test_a_file_that_is_replaced_while_it_is_encoded_is_refused(tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", ROWS * 20)
    encode = sft_examples.encode_example

    def replacing(encoder, row):
        write_rows(tmp_path / "new", OTHERS).replace(data)
        encode(encoder, row)

    monkeypatch.setattr(sft_examples, "encode_example", replacing)
    assert "changed while it was being read" in refusal(chats_of, config(tmp_path, data))
    assert not list(cache_folders.root().iterdir())


def test_a_file_that_is_replaced_before_the_run_records_it_is_refused(tmp_path):
    cfg = config(tmp_path, write_rows(tmp_path / "rows.jsonl", ROWS))
    job = job_of(cfg)
    sft.read_chats(cfg, job)
    write_rows(tmp_path / "rows.jsonl", OTHERS * 2)
    assert "changed while it was being read" in refusal(job.training().__enter__)


def test_hidden_folders_are_no_part_of_a_dataset(tmp_path):
    (tmp_path / "set/.git").mkdir(parents=True)
    write_rows(tmp_path / "set/train.jsonl", ROWS)
    before = fingerprint(f"hub:{tmp_path}/set")
    (tmp_path / "set/.git/index").write_text("refreshed")
    assert fingerprint(f"hub:{tmp_path}/set") == before
    assert fingerprint(f"hub:{tmp_path}/set", with_hidden=True) != before


def test_a_folder_with_new_contents_and_the_old_time_gives_the_new_rows(tmp_path, datasets):
    (tmp_path / "set").mkdir()
    for rows in (ROWS, OTHERS):
        os.utime(write_rows(tmp_path / "set/train.jsonl", rows), (1e9, 1e9))
        assert hub_rows(f"hub:{tmp_path}/set") == rows
    assert not list(cache_folders.root().iterdir())


def test_offline_a_config_loads_from_the_cache(tmp_path, datasets):
    folder = tmp_path / "crops"
    folder.mkdir()
    configs = {"small": ROWS, "large": OTHERS}
    listed = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in configs]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n")
    for name, rows in configs.items():
        write_rows(folder / f"{name}.jsonl", rows)
    for name in configs:
        datasets.load_dataset(str(folder), name)
    shutil.rmtree(folder)
    assert hub_rows("hub:crops:large") == OTHERS
    assert hub_rows("hub:crops:small:train") == ROWS


def test_a_saved_dataset_is_read_and_a_saved_dict_offers_a_split(tmp_path, datasets):
    splits = {"train": ROWS, "test": OTHERS}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    both.save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"n": 1})  # it leaves files there
    assert read_rows(tmp_path / "set/train") == ROWS
    assert f"data={tmp_path}/set/train" in refusal(read_rows, tmp_path / "set")
    assert f"eval_data={tmp_path}/set/test" in refusal(read_rows, tmp_path / "set", "eval_data")
    assert f"data={tmp_path}/set/test" in refusal(hub_rows, f"hub:{tmp_path}/set/test")


@pytest.mark.parametrize("depth", [40, 900, 100_000])
def test_deep_json_in_a_cell_gets_the_stated_limit(depth, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        lines = [["prompt", "completion", "tools"], ["q", "r", "[" * depth + "]" * depth]]
        csv.writer(file).writerows(lines)
    message = refusal(chats_of, config(tmp_path, tmp_path / "rows.csv"))
    assert "line 2: tools" in message and "limit of 32 levels" in message


def test_brackets_inside_a_cells_strings_are_not_nesting():
    value = ['"' + "[" * 99]
    assert Row({"cell": json.dumps(value)}, "here").decoded("cell") == value


def cached(recipe):
    rows = (Row(row, "here") for row in ROWS)
    return cache.cached(recipe, rows, lambda row: row, lambda row: row["prompt"])


def entries():
    return set(cache_folders.root().iterdir())


@pytest.mark.parametrize("name", ["rows.jsonl", "index.npy"])
@pytest.mark.parametrize("kept", [0, 0.6, 0.99])
def test_an_entry_that_is_cut_short_is_made_again(name, kept):
    cached("a")
    [entry] = entries()
    os.truncate(entry / name, int((entry / name).stat().st_size * kept))
    assert list(cached("a")) == ROWS


def test_the_least_recently_used_entry_goes_but_none_in_use_and_no_given_rows(monkeypatch):
    given = given_rows.as_file(ROWS, "data")
    in_use = cached("a")
    folders = {"a": entries().pop()}
    for name in "bc":
        cached(name)
        [folders[name]] = entries() - set(folders.values())
    for age, folder in enumerate(folders.values()):
        os.utime(folder, (age, age))
    cached("b")

    monkeypatch.setenv("PLAINLOOP_CACHE_GB", str(3.5 * cache_folders.size_of(folders["a"]) / 1e9))
    cached("d")
    assert [name for name in folders if folders[name].exists()] == ["a", "b"]
    assert list(in_use) == ROWS and given.exists()


def test_what_a_killed_run_left_goes_but_not_what_a_live_one_is_writing():
    cached("a")
    with cache_folders.scratch() as live:
        left = cache_folders.root() / "unfinished-killed"
        left.mkdir()
        (left / "rows.jsonl").write_text("half a row")
        cached("a")
        assert live.exists() and not left.exists()
