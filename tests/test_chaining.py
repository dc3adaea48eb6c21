"""A run's result is the model that was trained, wherever it is named and whatever comes after."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import call, job_of, laid_out, logged, logits_of, refusal, replay, run, write_rows

import distill
import grpo
import plainloop
import sft
from plainloop.models import hub
from plainloop.plumbing.config import load_config
from plainloop.plumbing.run import ManagedRun
from plainloop.plumbing.teacher import load_teacher

SHORT = ["steps=1", "eval_every=0", "lr=0.01", "lr_decay=none", "device=cpu"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), [{"prompt": "the cat", "completion": "sat"}])
    write_rows(Path("pairs.jsonl"), [{"prompt": "the cat", "chosen": "sat", "rejected": "mat"}])


def train(script, out_dir, *words):
    data = "pairs.jsonl" if script == "reward_model" else "rows.jsonl"
    words = {word.split("=")[0]: word for word in [*SHORT, f"data={data}", *words]}
    return call(script, *words.values(), f"out_dir={out_dir}")


def read(path):
    return json.loads(Path(path).read_text())


def exported(script, folder):
    call(script, folder, "mode=export")
    return Path(folder, "export/model.safetensors").read_bytes()


def edit(path, remove=(), **changes):
    old = yaml.safe_load(Path(path).read_text())
    kept = {key: value for key, value in old.items() if key not in remove}
    Path(path).write_text(json.dumps(kept | changes))


def as_stored(folder):
    """Take out of a run all that a release did not write."""
    record = read(f"{folder}/run.json")
    del record["chain_rules"]
    Path(folder, "run.json").write_text(json.dumps(record))
    edit(f"{folder}/final/plainloop.json", remove=["quantize", "quantize_experts"])
    for copy in Path(folder).glob("start-*"):
        shutil.rmtree(copy)


# ---- What a result brings


@pytest.mark.slow
def test_a_qlora_result_is_in_4_bits_as_a_model_and_as_a_teacher(checkpoint):
    words = ["quantize=nf4", "quantize_experts=false", "lora_rank=2"]
    first = train("sft", "first", f"model={checkpoint('llama')}", *words)
    ids = torch.arange(20, 28)[None]
    expected = logits_of(job_of(first).trained_model(), ids)
    shutil.copytree("first/final", "moved")

    second = load_config(sft.Config, ["model=moved", "out_dir=second"])
    assert (second.quantize, second.quantize_experts) == ("nf4", False)
    torch.testing.assert_close(logits_of(job_of(second).starting_model(), ids), expected)
    words = [f"model={checkpoint('llama')}", "teacher=moved", "mode=eval", "out_dir=student"]
    teacher = load_teacher(job_of(load_config(distill.Config, words)), "moved")
    torch.testing.assert_close(logits_of(teacher, ids), expected)

    assert load_config(sft.Config, ["model=moved", "quantize=none"]).quantize == "none"
    assert "start from the export" in refusal(train, "sft", "full", "model=moved", "lora_rank=0")
    exported("sft", "first")
    assert load_config(sft.Config, ["model=first/export"]).quantize == "none"

    as_stored("first")
    edit("first/config.yaml", remove=["quantize_experts"])
    second = load_config(sft.Config, ["model=first/final"])
    assert (second.quantize, second.quantize_experts) == ("nf4", False)

    # A stored run that went on from it without 4 bits is still the run of its command.
    train("sft", "old", "model=first/final", "quantize=none", "quantize_experts=true")
    as_stored("old")
    assert train("sft", "old", "model=first/final", "steps=2").quantize == "none"


@pytest.mark.slow
def test_a_qlora_reward_model_scores_as_it_was_trained(checkpoint):
    words = [f"model={checkpoint('llama')}", "quantize=nf4", "lora_rank=2", "steps=2"]
    train("reward_model", "judge", *words, "eval_data=pairs.jsonl", "eval_every=2")
    cfg = load_config(grpo.Config, [words[0], "out_dir=policy"])
    reward = job_of(cfg).load_classifier(str(Path("judge/final").absolute()))
    [score] = reward(laid_out([{"prompt": "the cat"}]), ["sat"])
    last = json.loads(Path("judge/samples.jsonl").read_text().splitlines()[-1])
    assert score == pytest.approx(last["chosen_score"], abs=1e-4)


@pytest.mark.parametrize("word", ["lora_rank=4", "lora_alpha=5", "lora_targets=[q_proj]"])
def test_a_lora_key_that_the_adapter_contradicts_is_refused_by_name(word, capsys):
    own = ["lora_rank=2", "lora_alpha=8", "lora_targets=[v_proj,q_proj]"]
    run("sft", "first", *own, "steps=1")
    key, value = word.split("=")
    assert refusal(train, "sft", "second", "model=first/final", word).startswith(key)
    train("sft", "second", "model=first/final", *own)
    assert "the adapter" not in capsys.readouterr().err
    Path("job.yaml").write_text(f"{key}: {value}")
    call("sft", "job.yaml", "model=first/final", "data=rows.jsonl", *SHORT)
    assert f"the config's {key}" in capsys.readouterr().err


def test_a_typed_key_wins_over_another_that_the_result_brings():
    write_rows(Path("beds.jsonl"), [{"bed": "east", "crop": "beans"}])
    words = ["prompt_template={bed}?", "completion_template={bed}", "chat=false"]
    run("sft", "first", "data=beds.jsonl", "eval_every=0", "steps=1", *words)

    def taken(*words):
        cfg = load_config(sft.Config, ["model=first/final", *words])
        return cfg.prompt_template, cfg.completion_template, cfg.chat

    assert taken() == ("{bed}?", "{bed}", "false")
    assert taken("answer_column=crop") == ("{bed}?", "", "false")
    assert taken("ignore_columns=[bed]") == ("", "", "false")
    assert taken("chat_template_kwargs={enable_thinking: false}") == ("{bed}?", "{bed}", "auto")


def test_an_export_has_no_private_text_and_finds_its_keys_in_the_run_folder():
    words = ["system_prompt=secret", "prompt_template=secret {prompt}"]
    run("sft", "first", *words, "chat_template_kwargs={name: secret}", "steps=1")
    exported("sft", "first")
    assert not any(b"secret" in path.read_bytes() for path in Path("first/export").iterdir())
    Path("latest").symlink_to("first/export")
    for name in ("first/export", "latest"):
        assert load_config(sft.Config, [f"model={name}"]).system_prompt == "secret"


# ---- A later stage stays whole


@pytest.mark.parametrize(("first_rank", "second_rank"), [(2, 2), (0, 2), (2, 0)])
def test_a_later_stage_outlives_an_earlier_one(first_rank, second_rank):
    run("sft", "first", f"lora_rank={first_rank}", "steps=1")
    words = ["model=first/final", f"lora_rank={second_rank}"]
    train("sft", "whole", *words, "steps=2")
    train("sft", "second", *words)
    expected = exported("sft", "whole")
    call("sft", "first", "steps=3")
    train("sft", "second", *words, "steps=2")
    assert exported("sft", "second") == expected

    shutil.rmtree("first")
    Path("second").rename("moved")
    assert exported("sft", "moved") == expected
    train("sft", "third", "model=moved/final", "lr=1e-30")
    shutil.rmtree("moved")
    assert exported("sft", "third") == expected


def test_a_stored_later_stage_finds_what_a_stored_earlier_one_replaced():
    run("sft", "first", "lora_rank=2", "steps=1")
    train("sft", "second", "model=first/final")
    expected = exported("sft", "second")
    as_stored("first")
    as_stored("second")
    for steps in (2, 3):
        call("sft", "first", f"steps={steps}")
    assert exported("sft", "second") == expected


def test_a_teacher_and_a_reward_model_stay_those_that_the_run_began_with():
    run("sft", "teacher", "steps=1")
    train("reward_model", "judge", "model=teacher/final", "lora_rank=2")
    run("distill", "student", "teacher=teacher/final", "rewards={./judge/final: 1}", "steps=1")
    after = read("student/report.json")["after"]
    call("sft", "teacher", "steps=3")
    call("reward_model", "judge", "steps=3")
    assert plainloop.run("distill", "student", mode="eval") == pytest.approx(after)
    assert not call("distill", "student", "steps=2").run_folder.changed_code()
    assert not list(Path("student").glob("best-step-*"))


def test_a_flow_run_keeps_the_adapter_that_it_began_from():
    run("flow_grpo", "first", "lora_rank=2", "steps=1", "eval_every=0")
    run("flow_grpo", "second", "lora_rank=2", "adapter=first/final", "steps=1", "eval_every=0")
    expected = exported("flow_grpo", "second")
    call("flow_grpo", "first", "steps=2")
    assert exported("flow_grpo", "second") == expected


def test_with_no_out_dir_a_result_that_has_moved_on_starts_a_new_run():
    run("sft", "first", "steps=1")
    words = ["model=first/final", "data=rows.jsonl", *SHORT]
    folder = call("sft", *words).folder
    shutil.rmtree(folder / "final")  # now it is unfinished
    assert load_config(sft.Config, words).folder == folder
    call("sft", "first", "steps=2")
    assert load_config(sft.Config, words).folder != folder


def trained_prompts(folder):
    return set(np.load(f"{folder}/trained_prompts.npy"))


def on_prompt(prompt):
    path = write_rows(Path(f"{prompt}.jsonl"), [{"prompt": prompt, "completion": "a"}])
    return f"data={path}"


def test_a_flow_run_knows_the_prompts_that_its_weights_were_trained_on():
    words = ["steps=1", "eval_every=0", "lora_rank=0"]
    run("flow_grpo", "first", on_prompt("a beep"), *words)
    weights = "weights=first/final/model.safetensors"
    run("flow_grpo", "second", on_prompt("a hum"), weights, *words)
    assert trained_prompts("first") < trained_prompts("second")


def test_an_exported_base_brings_its_trained_prompts_and_not_the_runs_keys():
    run("sft", "first", on_prompt("one"), "steps=1", "eval_every=0")
    train("sft", "second", "model=first/final", on_prompt("two"), "system_prompt=Be a cat")
    call("sft", "second", "mode=export", "weights=base")
    third = train("sft", "third", "model=second/export-base", on_prompt("three"))
    assert trained_prompts("first") < trained_prompts("third") and third.system_prompt == ""


def test_a_model_and_an_adapter_both_bring_their_trained_prompts():
    run("sft", "whole", on_prompt("one"), "steps=1", "eval_every=0")
    run("sft", "lora", on_prompt("two"), "steps=1", "eval_every=0", "lora_rank=2")
    train("sft", "both", "model=whole/final", "adapter=lora/final", on_prompt("three"))
    assert trained_prompts("whole") | trained_prompts("lora") < trained_prompts("both")


# ---- A teacher


@pytest.mark.slow
def test_all_end_tokens_are_graded_as_one(checkpoint, monkeypatch):
    from transformers import AutoModelForCausalLM

    teacher = shutil.copytree(checkpoint("gpt2"), "teacher")
    edit("teacher/generation_config.json", eos_token_id=[0, 2])  # the student has 0 and 3
    prompts = []
    replay(monkeypatch, lambda n, prompt: prompts.append(prompt) or [40, 3])
    words = [f"model={checkpoint('llama')}", "teacher=teacher", "prompts_per_step=1"]
    train("distill", "student", *words, "max_new_tokens=4")
    logp = []
    for folder in (checkpoint("llama"), teacher):
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[*prompts[0], 40]]))[0]
        first, last = logits[0, -2:].log_softmax(dim=1)
        logp.append((first[40] + last[[0, 2, 3]].logsumexp(dim=0)).item())
    expected = (logp[0] - logp[1]) / 2
    assert logged(Path("student"), "teacher_kl") == pytest.approx([expected], abs=1e-4)

    shutil.rmtree("teacher")
    exported("distill", "student")
    assert read("student/export/generation_config.json")["eos_token_id"] == [0, 3, 2]


def test_a_teacher_with_a_prompt_key_that_the_student_lacks_is_refused():
    run("sft", "teacher", "system_prompt=Be a cat", "steps=1")
    words = ["distill", "student", "teacher=teacher/final", "steps=1"]
    assert "system_prompt='Be a cat'" in refusal(run, *words)
    run(*words, "system_prompt=")


# ---- best/ and eval.json


def test_a_run_that_has_evaluated_only_its_start_has_no_best(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ManagedRun, "must_stop", lambda run: setattr(run, "stopped_by", 2) or True)
        run("sft", "run", "lr=1e-30")
    assert "no best weights yet" in refusal(call, "sft", "run", "mode=export", "weights=best")
    assert "no best weights yet" in refusal(train, "sft", "next", "model=run/best")
    call("sft", "run")
    call("sft", "run", "mode=export", "weights=best")
    assert "is the model that the run started from" in capsys.readouterr().err


def test_a_reward_model_that_never_beat_step_0_has_no_best(capsys):
    write_rows(Path("held.jsonl"), [{"prompt": "the cat!", "chosen": "mat", "rejected": "sat"}])
    run("reward_model", "judge", "data=pairs.jsonl", "eval_data=held.jsonl", "rewards={}")
    assert read("judge/report.json")["best_step"] == 0 and not Path("judge/best").exists()
    assert "there is no best/" in capsys.readouterr().out
    assert "beat step 0" in refusal(call, "reward_model", "judge", "mode=export", "weights=best")


def test_eval_json_names_its_weights_and_its_data(tmp_path, capsys):
    def scored(*words):
        cfg = call("sft", *words, "mode=eval")
        named = read(cfg.folder / "eval.json")
        return named["weights"], named["step"], named["data"]

    run("sft", "run")
    task = "held out from the task spelling"
    assert scored("run") == (f"{tmp_path}/run/final", 4, task)
    rows = f"{tmp_path}/rows.jsonl"
    named = scored("model=run/final", "data=rows.jsonl", "eval_data=rows.jsonl")
    assert named == (f"{tmp_path}/run/final", 0, rows)
    assert "untrained" not in capsys.readouterr().err
    shutil.rmtree("run/final")
    assert scored("run") == (f"{tmp_path}/run/checkpoints/step-00000004.safetensors", 4, task)


def test_the_step_of_best_is_known_without_the_checkpoints():
    run("sft", "run")
    shutil.rmtree("run/checkpoints")
    call("sft", "run", "mode=eval", "weights=best")
    assert read("run/eval.json")["step"] == read("run/report.json")["best_step"] > 0


# ---- The hub


@pytest.fixture
def hub_with(tmp_path, monkeypatch):
    """A stand-in for the hub's server. hub_with(NAME...) makes it fail on those, or on "list"."""
    import httpx2
    import huggingface_hub
    from huggingface_hub import errors

    files = ["config.json", "tokenizer.json", "chat_template.jinja", "vocab.json"]
    commit = "a" * 40
    snapshot = tmp_path / "models--lab--model/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(commit)
    failing = set()

    def answer(name, status):
        response = httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1"))
        if huggingface_hub.is_offline_mode():
            return errors.LocalEntryNotFoundError(name)
        kind = errors.RemoteEntryNotFoundError if status == 404 else errors.HfHubHTTPError
        return kind(name, response=response)

    def download(repo, filename, **options):
        if not (snapshot / filename).exists():
            if filename in failing or filename not in files:
                raise answer(filename, 503 if filename in failing else 404)
            (snapshot / filename).write_text("{}")
        return str(snapshot / filename)

    def listed(api, **options):
        if "list" in failing:
            raise answer("list", 503)
        return [huggingface_hub.RepoFile(path=name, size=2, oid="0") for name in files]

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub._snapshot_download.hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", listed)

    def fail(*names, offline=False):
        failing.clear()
        failing.update(names)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        hub.download.cache_clear()

    yield fail
    hub.download.cache_clear()


@pytest.mark.parametrize("also", [[], ["list"]])
def test_a_file_that_fails_to_download_is_not_taken_for_one_that_the_model_lacks(also, hub_with):
    hub_with("chat_template.jinja", *also)
    assert "did not supply it" in refusal(hub.find, "lab/model")
    hub_with(*also)
    assert (hub.find("lab/model") / "chat_template.jinja").exists()


def test_offline_the_cache_may_lack_only_a_spare_file(hub_with):
    hub_with()
    folder = hub.find("lab/model")
    (folder / "vocab.json").unlink()
    hub_with("vocab.json", offline=True)
    assert hub.find("lab/model") == folder
    (folder / "chat_template.jinja").unlink()
    hub_with("vocab.json", "chat_template.jinja", offline=True)
    assert "did not supply it" in refusal(hub.find, "lab/model")
