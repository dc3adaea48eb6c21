"""One rule for the run folder: we replace or delete only what we wrote."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SCRIPTS, call, lines, outcome, refusal, run, write_rows
from safetensors.torch import load_file
from test_released import FIRST, copy_of

import grpo
from plainloop.models import disk, messages, sampler
from plainloop.models.messages import UserError
from plainloop.plumbing import settings
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import launch

pytestmark = pytest.mark.slow

PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}


@pytest.mark.parametrize(
    "spelling", ["../a/pairs.jsonl", "link.jsonl", "hard.jsonl", "../a/*.jsonl"]
)
def test_an_input_is_never_written_over(spelling, tmp_path, monkeypatch):
    for name in ("a", "here"):
        (tmp_path / name).mkdir()
    data = write_rows(tmp_path / "a/pairs.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    before = data.read_text()
    monkeypatch.chdir(tmp_path / "here")
    Path("link.jsonl").symlink_to(data)
    os.link(data, "hard.jsonl")
    assert "which is its data" in refusal(run, "lm_dpo", "../a", f"data={spelling}")
    assert data.read_text() == before


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[
            (name, "train")
            for name in ("pairs.jsonl", "eval_pairs.jsonl", "run.json", "report.json")
        ],
        *[(name, "eval") for name in ("eval.json", "eval_samples.jsonl")],
        ("final/model.safetensors", "train"),
        ("base/config.json", "train"),
    ],
)
def test_another_programs_file_is_refused_and_kept(name, mode, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"format": "theirs"}')
    assert "plainloop run" in refusal(run, "lm_dpo", tmp_path, f"mode={mode}")
    assert (tmp_path / name).read_text() == '{"format": "theirs"}'


def test_answers_do_not_replace_the_questions(tmp_path):
    folder = run("grpo", tmp_path).folder
    questions = write_rows(folder / "answers.jsonl", [{"prompt": "1+1="}])
    assert "its eval_data" in refusal(call, "grpo", folder, "mode=sample", f"eval_data={questions}")


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("script", ["grpo", "flow_dpo", "reinforce"])
def test_the_users_files_in_final_and_export_stay(script, is_released, tmp_path):
    if is_released:
        folder = copy_of(FIRST / script, tmp_path).parent
    else:
        folder = run(script, tmp_path).folder
    call(script, folder, "mode=export")
    theirs = [folder / a / b for a in ("final", "export") for b in ("README.md", ".git/HEAD")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    written = {path: path.stat().st_ino for path in folder.glob("[fe]*/*.safetensors")}
    call(script, folder, "steps=6")
    call(script, folder, "mode=export")
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert len(written) == 2 and all(path.stat().st_ino != old for path, old in written.items())


def test_a_run_that_was_copied_without_its_hidden_files_goes_on(tmp_path):
    run("lm_dpo", tmp_path / "whole", "steps=6", "show_every=0")
    run("lm_dpo", tmp_path / "a", "show_every=0")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    call("lm_dpo", tmp_path / "b", "steps=6")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.usefixtures("few_rows")
def test_export_gives_the_newest_weights_if_final_was_cut_off(script, tmp_path, monkeypatch):
    run(script, tmp_path / "whole", "steps=7")
    run(script, tmp_path / "run")

    def cut_off(source, target):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        move = shutil.move
        patch.setattr(shutil, "move", lambda a, b: (cut_off if "final" in b.parts else move)(a, b))
        run(script, tmp_path / "run", "steps=7")
    call(script, tmp_path / "run", "mode=export")
    exported = load_file(next(tmp_path.glob("run/export/*.safetensors")))
    expected = load_file(next(tmp_path.glob("whole/final/*.safetensors")))
    torch.testing.assert_close(exported, expected, atol=0, rtol=0)


def test_export_writes_through_a_symbolic_link(tmp_path):
    folder = run("grpo", tmp_path / "run").folder
    (tmp_path / "disk").mkdir()
    (folder / "export").symlink_to(tmp_path / "disk")
    for _ in range(2):
        call("grpo", folder, "mode=export")
    assert (folder / "export").is_symlink() and (tmp_path / "disk/model.safetensors").exists()


def test_only_path_keys_are_paths(tmp_path):
    prompt = "system_prompt=" + "Fix this. " * 40 + "See {}/main.py"
    run("grpo", tmp_path, prompt.format("src"))
    assert "different system_prompt" in refusal(run, "grpo", tmp_path, prompt.format("lib"))


def test_two_reward_files_of_one_name_both_count(tmp_path, capsys):
    for name in "ab":
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / "tests/rewards.py", tmp_path / name / "r.py")
    key = f"rewards={{{tmp_path}/a/r.py:varied: %s, {tmp_path}/b/r.py:varied: 1}}"
    cfg = run("grpo", tmp_path / "run", key % 2, "system_prompt=see a/b.py")
    assert "different rewards" in refusal(call, "grpo", cfg.folder, key % 3)
    (tmp_path / "a/r.py").write_text((tmp_path / "a/r.py").read_text() + "\n")
    assert cfg.run_folder.changed_keys() + cfg.run_folder.changed_code() == ["r.py"]

    # The same run, as version 0.1 recorded it.
    record = json.loads((cfg.folder / "run.json").read_text())
    record["keys"] |= {"rewards": {"r.py:varied": 1.0}, "system_prompt": "b.py"}
    record["code"] = {"r.py": record["code"]["r.py#2"], "b.py": "e3b0c44298fc1c14"}
    del record["started"]
    (cfg.folder / "run.json").write_text(json.dumps(record))
    assert cfg.run_folder.changed_keys() + cfg.run_folder.changed_code() == []


def test_a_key_that_is_newer_than_the_run_must_keep_its_default(tmp_path):
    config = copy_of(FIRST / "grpo", tmp_path)
    assert "different mask_truncated" in refusal(call, "grpo", config, "mask_truncated=true")


def test_a_relative_path_with_a_colon_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("qwen:7b").mkdir()
    cfg = load_config(grpo.Config, ["grpo_char", "model=qwen:7b", "out_dir=run"])
    assert cfg.model == str(tmp_path / "qwen:7b")


@pytest.mark.parametrize("first", ["part0", "this_has_metadata"])  # the second is like captions
def test_shards_count_by_their_contents(first, tmp_path):
    (tmp_path / "rows").mkdir()
    for n, name in enumerate([first, "part1"]):
        write_rows(tmp_path / f"rows/{name}.jsonl", [{"prompt": f"{n}+{i}="} for i in range(3)])
    run("grpo", tmp_path / "run", f"data={tmp_path}/rows")
    run("grpo", tmp_path / "run", f"data={tmp_path}/rows/*.jsonl")
    write_rows(tmp_path / "rows/part1.jsonl", [{"prompt": "other"}])
    assert "different data" in refusal(run, "grpo", tmp_path / "run", f"data={tmp_path}/rows")
    run("grpo", tmp_path / "new", f"data={tmp_path}/rows")
    assert '"other"' in (tmp_path / "new/samples.jsonl").read_text()
    assert "read as data" in refusal(run, "grpo", tmp_path / "rows/run", f"data={tmp_path}/rows")


def test_a_log_file_gets_whole_lines_and_no_bar(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(messages, "QUIET_SECONDS", 0)
    run("grpo", tmp_path)
    shown = capfd.readouterr().err
    assert "\r" not in shown and "3/4" in shown


def test_help_works_for_a_key_with_no_comment(tmp_path, monkeypatch, capsys):
    source = "import dataclasses, grpo\n@dataclasses.dataclass\nclass Config(grpo.Config):\n"
    (tmp_path / "my_script.py").write_text(source + "    bare: int = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["my_script.py", "--help"])
    launch(grpo.main, __import__("my_script").Config)
    assert "bare=3" in capsys.readouterr().out
    assert all(meaning for _, _, meaning in settings.describe(grpo.Config))


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.usefixtures("few_rows")
def test_eval_keeps_every_sample_and_sample_answers_every_row(script, tmp_path):
    rows = [{"prompt": f"a beep then a hum {i}", "answer": i} for i in range(19)]
    held_out = f"eval_data={write_rows(tmp_path / 'rows.jsonl', rows)}"
    folder = run(script, tmp_path / "run").folder
    for mode, name in (("eval", "eval_samples.jsonl"), ("sample", "answers.jsonl")):
        call(script, folder, f"mode={mode}", held_out)
        prompts = dict.fromkeys(line["prompt"] for line in lines(folder / name))
        assert list(prompts) == [row["prompt"] for row in rows]
    assert any(key.endswith("_se") for key in json.loads((folder / "eval.json").read_text()))


def test_the_other_modes_find_the_run_that_the_command_trained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/rewards.py", "r.py")
    settings = "task: sums\nmodel: base\nsteps: 2\neval_size: 1\nmax_new_tokens: 2\n"
    Path("x.yaml").write_text(settings + "rewards: {r.py:varied: 2}")
    shutil.copytree(run("grpo", "first").folder / "base", "base")
    reward = "rewards={r.py:varied: 1}"

    def folder(*words):
        return load_config(grpo.Config, ["x.yaml", *words]).folder.name

    trained = {
        words: call("grpo", "x.yaml", *words).folder.name
        for words in [(), (reward,), ("seed=1",), ("steps=1",)]
    }
    assert len(set(trained.values())) == 4
    for words, name in trained.items():
        assert folder(*words, "mode=eval", "temperature=0") == name
    Path("r.py").write_text(Path("r.py").read_text() + "\n")
    assert folder(reward, "mode=export") == trained[(reward,)]

    Path("runs", trained[(reward,)], "report.json").unlink()  # as if the reward had failed
    assert folder(reward) == trained[(reward,)]


def test_sft_answers_whole_lines_of_a_text_file(tmp_path, monkeypatch):
    folder = run("sft", tmp_path / "run").folder
    (tmp_path / "questions.txt").write_text("Spell out 12:\n")
    asked = []
    generate = sampler.generate
    monkeypatch.setattr(
        sampler,
        "generate",
        lambda *args, **keys: asked.extend(args[2]) or generate(*args, **keys),
    )
    call("sft", folder, "mode=sample", f"eval_data={tmp_path}/questions.txt")
    assert asked == [list(b"Spell out 12:")]


def test_a_refused_start_leaves_no_lock_while_its_error_is_kept(tmp_path):
    for path in run("grpo", tmp_path, "steps=1").run_folder.checkpoints().values():
        path.write_bytes(b"")
    with pytest.raises(UserError, match="no whole checkpoint") as kept:
        run("grpo", tmp_path)
    disk.lock(tmp_path / ".lock", wait=False).close()
    assert kept.value.__traceback__


def test_a_long_first_key_is_not_taken_for_a_file(tmp_path):
    words = [f"system_prompt={'x' * 300}", f"out_dir={tmp_path}"]
    assert load_config(grpo.Config, words).system_prompt == "x" * 300
