"""A run is tied to the weights that it began from, wherever they lie."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch
from helpers import VARIED, call, lines, logged, refusal, write_rows
from safetensors.torch import load_file, save_file
from test_hub import edited, load, theirs

from plainloop.models import hub
from plainloop.plumbing import folder as folders

pytestmark = pytest.mark.slow
SMALL = ["prompts_per_step=1", "group_size=2", "max_new_tokens=4", "eval_every=0", VARIED]


def train(model, folder, *words, steps=1):
    words = [f"model={model}", f"out_dir={folder}", f"steps={steps}", "device=cpu", *words]
    return call("grpo", "grpo_hf", *SMALL, *words)


def nudge(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def base(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "base")


def test_a_changed_base_is_noticed_and_a_moved_one_is_accepted(base, tmp_path):
    run = train(base, tmp_path / "run").folder
    moved = base.rename(tmp_path / "moved")
    assert "model=NEW_PATH" in refusal(call, "grpo", run, "mode=export")
    call("grpo", run, "mode=export", f"model={moved}")
    call("grpo", run, "steps=2", f"model={moved}")
    nudge(moved)
    for word in ("steps=3", "mode=export", "mode=sample"):
        assert "not those it began from" in refusal(call, "grpo", run, word)
    assert "have changed" in refusal(train, run / "final", tmp_path / "next")


@pytest.fixture
def branches_of(base, tmp_path, monkeypatch):
    """A stand-in for the hub with two commits. Returns its branches, which a test may move."""
    import huggingface_hub

    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(base, tmp_path / commit)
        nudge(base)
    branches = {"main": "a" * 40, "next": "b" * 40}

    def download_file(repo, filename, revision=None):
        return tmp_path / branches.get(revision or "main", revision) / filename

    def download_folder(repo, revision=None, allow_patterns=()):
        assert revision not in (None, *branches), "the index of branches may be out of date"
        return tmp_path / revision

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_folder)
    hub.download.cache_clear()
    yield branches
    hub.download.cache_clear()


def test_a_run_keeps_its_commit_when_the_hubs_main_moves(branches_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("some-lab").mkdir()  # a local folder that is named like the organisation
    train("some-lab/model", "whole", steps=2)
    train("some-lab/model", "run")
    branches_of["main"] = branches_of["next"]
    hub.download.cache_clear()
    train("some-lab/model", "run", steps=2)
    assert logged(Path("run"), "grad_norm") == logged(Path("whole"), "grad_norm")
    train("some-lab/model@next", "other")
    for folder, commit in (("run", "a" * 40), ("other", "b" * 40)):
        assert (
            json.loads(Path(folder, "run.json").read_text())["bases"]["model"]["commit"] == commit
        )
        assert (
            json.loads(Path(folder, "final/adapter_config.json").read_text())["revision"] == commit
        )


def test_a_gated_model_says_to_log_in(monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError

    def gated(*args, **options):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    assert "hf auth login" in refusal(hub.find, "some-lab/gated")


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_refused_by_name(setting, named, base, tmp_path):
    final = train(base, tmp_path / "run").folder / "final"
    assert named in refusal(load, edited(final, tmp_path, "adapter_config.json", **setting))


def test_export_carries_the_other_files_and_may_be_bfloat16(base, tmp_path):
    others = ["tokenizer.model", "preprocessor_config.json", "processor_config.json"]
    for name in others:
        (base / name).write_text("{}")
    run = train(base, tmp_path / "run").folder
    call("grpo", run, "mode=export")
    exact = load_file(run / "export/model.safetensors")
    call("grpo", run, "mode=export", "export_dtype=bfloat16")
    rounded = {name: weight.bfloat16() for name, weight in exact.items()}
    torch.testing.assert_close(load_file(run / "export/model.safetensors"), rounded, atol=0, rtol=0)
    assert all((run / "export" / name).exists() for name in others)
    assert json.loads((run / "export/config.json").read_text())["dtype"] == "bfloat16"
    assert theirs(run / "export").config.model_type == "llama"


def test_the_template_beside_an_adapter_wins_and_is_handed_on(base, tmp_path, capsys):
    final = train(base, tmp_path / "one").folder / "final"
    template = "Q: {{ messages[-1].content }} A:"
    (final / "chat_template.jinja").write_text(template)
    train(final, tmp_path / "two")
    assert "Q: What is 1 + 2? A:" in capsys.readouterr().out
    assert (tmp_path / "two/final/chat_template.jinja").read_text() == template


def test_a_template_sees_the_day_on_which_the_run_began(base, tmp_path, monkeypatch, capsys):
    (base / "chat_template.jinja").write_text("{{ strftime_now('%Y') }} {{ messages[0].content }}")

    class LongAgo(date):
        today = classmethod(lambda cls: date(1999, 12, 31))

    with monkeypatch.context() as patch:
        patch.setattr(folders, "date", LongAgo)
        train(base, tmp_path / "run")
    capsys.readouterr()
    train(base, tmp_path / "run", steps=2)
    assert "1999 What is" in capsys.readouterr().out


def test_warm_steps_on_a_real_checkpoint_points_to_sft(base, tmp_path, capsys):
    train(base, tmp_path / "run", "warm_steps=10")
    assert "run sft.py" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["sft", "lm_dpo", "grpo", "reinforce"])
def test_one_over_long_prompt_is_dropped_and_counted(script, base, tmp_path, capsys):
    rows = [{"prompt": prompt, "answer": "a"} for prompt in ("the cat", "z" * 200, "the mat")]
    words = [f"model={base}", f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "steps=1"]
    words += ["eval_every=0", "max_new_tokens=4", f"out_dir={tmp_path}/run", "device=cpu"]
    words += [VARIED] if script != "sft" else []
    words += ["max_dropped=0.5"]
    if script == "reinforce":
        from test_families import STRATEGIES

        words += ["token_budget=8", f"strategies={STRATEGIES}", "step_prompt={edges}"]
        words += ["baseline=moving"]
    call(script, f"{script}_hf", *words)
    shown = capsys.readouterr().err
    assert "1 dropped" in shown and "rows.jsonl, line 2" in shown
    assert "zzz" not in str(lines(tmp_path / "run/samples.jsonl"))
