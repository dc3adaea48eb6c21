"""weights=base: the model that a run started from."""

import json

import pytest
import torch
from helpers import SCRIPTS, call, lines, refusal, run, write_rows
from safetensors.torch import load_file
from test_verdict import chats


def read(path):
    return json.loads(path.read_text())


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_scores_as_the_run_did_before_its_first_step(script, tmp_path):
    cfg = run(script, tmp_path, "steps=2")
    call(script, tmp_path, "mode=eval", "weights=base")
    scored = read(tmp_path / "eval.json")
    before = read(tmp_path / "report.json")["before"]
    assert {key: scored[key] for key in before} == pytest.approx(before, abs=1e-5)
    assert (scored["weights"], scored["step"]) == (cfg.model, 0)

    call(script, tmp_path, "mode=export", "weights=base")
    assert list(tmp_path.glob("export-base/*.safetensors")) and not (tmp_path / "export").exists()
    assert "other modes" in refusal(call, script, tmp_path, "weights=base")


@pytest.mark.parametrize("rank", [0, 2])
def test_its_export_is_the_base_and_spares_the_trained_one(rank, checkpoint, tmp_path):
    base = checkpoint("llama")
    data = write_rows(tmp_path / "rows.jsonl", chats(range(8)))
    folder = tmp_path / "run"
    words = [f"model={base}", f"data={data}", f"lora_rank={rank}", "lr=0.01", "device=cpu"]
    call("sft", *words, "steps=1", f"out_dir={folder}")
    call("sft", folder, "mode=export")
    trained = (folder / "export/model.safetensors").read_bytes()
    call("sft", folder, "mode=export", "weights=base")
    assert (folder / "export/model.safetensors").read_bytes() == trained
    exported = load_file(folder / "export-base/model.safetensors")
    torch.testing.assert_close(exported, load_file(base / "model.safetensors"), atol=0, rtol=0)

    sample = ["mode=sample", f"eval_data={data}", "max_new_tokens=4"]
    call("sft", folder, *sample, "weights=base")
    call("sft", *words, *sample, f"out_dir={tmp_path}/untrained")
    assert lines(folder / "answers.jsonl") == lines(tmp_path / "untrained/answers.jsonl")
