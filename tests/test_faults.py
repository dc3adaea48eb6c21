"""A run learns what the file says, or it is refused, with the key that settles it."""

import gzip
import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
from helpers import (
    CPU,
    ROOT,
    VARIED,
    arguments,
    call,
    lines,
    logged,
    read_rows,
    refusal,
    run,
    write_rows,
)
from test_chat import WITH_TOOLS, prepared, said, text_of  # noqa: F401
from test_hub import edited
from test_rewards import reward_key, write

import grpo
import lm_dpo
import plainloop
import sft
from plainloop.inputs import column_layouts, file_formats
from plainloop.inputs.row import Row
from plainloop.models import hub, loading
from plainloop.plumbing import launch, plugins
from plainloop.plumbing.config import load_config
from plainloop.tasks import answers

# ruff: noqa: F811


def test_dollys_context_is_in_the_prompt(prepared):
    row = {"instruction": "How many?", "context": "Ann has 3 figs.", "response": "3"}
    setup = prepared(sft, [row])
    assert text_of(setup, setup.train[0].prompt_ids) == "How many?\n\nAnn has 3 figs."


def test_text_beside_a_label_is_refused_with_the_two_keys(prepared):
    rows = [{"ticket_id": 1, "text": "It broke.", "label": "fault"}]
    assert 'prompt_template="{text}" answer_column=label' in refusal(prepared, sft, rows)
    setup = prepared(sft, rows, "prompt_template={text}", "answer_column=label")
    assert text_of(setup, setup.train[0].replies[0]) == "fault<eos>"


@pytest.mark.slow
def test_tool_calls_that_the_template_cannot_write_are_refused(prepared):
    rows = [{"messages": [*WITH_TOOLS, said("assistant", "Yes.")]}]
    assert "leaves out its tool_calls" in refusal(lambda: prepared(sft, rows, template="smollm2"))


def test_a_column_of_image_files_is_refused(prepared):
    rows = [{"prompt": "What is this?", "completion": "A fig.", "scan": "pictures/1.jpg"}]
    assert "ignore_columns=[scan]" in refusal(prepared, sft, rows)


def test_a_table_with_a_title_in_a_txt_file_is_a_table(tmp_path):
    (tmp_path / "a.txt").write_text("Our questions\nprompt,answer\na,1\nb,2\n")
    assert [row["answer"] for row in read_rows(tmp_path / "a.txt")] == ["1", "2"]


def test_losing_over_a_tenth_of_the_rows_needs_a_key_and_is_recorded(tmp_path):
    rows = [{"prompt": "a" * (99 if i else 1), "completion": "b"} for i in range(100)]
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "max_length=8", "eval_every=0"]
    assert "max_dropped" in refusal(run, "sft", tmp_path / "run", *words)
    run("sft", tmp_path / "run", *words, "max_dropped=0.99")
    counts = json.loads((tmp_path / "run/report.json").read_text())["rows"]["rows of data"]
    assert counts == {"read": 100, "dropped: the prompt alone fills max_length=8": 99}


@pytest.mark.parametrize("script", ["sft", "grpo", "distill"])
def test_sampling_writes_a_line_for_each_row_with_its_columns(script, tmp_path):
    rows = [{"ID": i, "prompt": "a" * (5000 if i == 1 else i + 1)} for i in range(4)]
    folder = run(script, tmp_path / "run").folder
    call(script, folder, "mode=sample", f"eval_data={write_rows(tmp_path / 'q.jsonl', rows)}")
    written = lines(folder / "answers.jsonl")
    assert [{key: line[key] for key in rows[0]} for line in written] == rows
    assert [line["completion"] is None for line in written] == [False, True, False, False]


@pytest.mark.slow
def test_two_very_small_numbers_are_not_equal():
    texts = [r"\boxed{9.1 \times 10^{-31}}", r"\boxed{1.6 \times 10^{-19}}", "9.1e-31"]
    assert answers.math_answer(texts, ["1.6e-19"] * 3) == [0, 1, 0]


def test_verls_ground_truth_wins_over_a_solution_column(prepared):
    row = {"prompt": "Who lies?", "solution": [True], "reward_model": {"ground_truth": "Ann"}}
    assert prepared(grpo, [row]).train[0]["answer"] == "Ann"


@pytest.mark.slow
def test_a_message_that_is_a_whole_formatted_prompt_is_not_templated_twice(prepared):
    whole = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": [said("user", whole)], "answer": 1}]
    key = "prompt_template={prompt.0.content}"
    assert key in refusal(lambda: prepared(grpo, rows, template="smollm2"))
    setup = prepared(grpo, rows, key, template="smollm2")
    assert text_of(setup, setup.train[0].prompt_ids) == whole


def test_a_list_of_outputs_is_not_taken_for_a_prompt_alone(prepared):
    rows = [{"instruction": "Greet me.", "output": ["Good day", "What"]}]
    assert "chosen and rejected" in refusal(prepared, lm_dpo, rows)


def test_a_worked_solution_gives_what_follows_its_last_a_as_the_answer():
    for gold in ("Two nines.\nA: 18", "She sells 9 at $2 each. A: 18", "Two nines.\nA:18"):
        assert answers.answer(["It is 18.", "It is 9."], [gold] * 2) == [1, 0]


SCALED = "def f(texts): return [SCALE * len(set(text)) for text in texts]"


def test_pairs_are_not_reused_under_a_changed_reward(tmp_path):
    run("lm_dpo", tmp_path / "run", reward_key(tmp_path, SCALED.replace("SCALE", "-1")))
    key = reward_key(tmp_path, SCALED.replace("SCALE", "1"))
    assert "made by the old code" in refusal(run, "lm_dpo", tmp_path / "run", key, "steps=6")


def test_before_and_after_are_on_one_reward(tmp_path):
    words = ["lr=1e-9", "eval_temperature=0"]
    run("grpo", tmp_path / "run", reward_key(tmp_path, SCALED.replace("SCALE", "1")), *words)
    key = reward_key(tmp_path, SCALED.replace("SCALE", "10"))
    run("grpo", tmp_path / "run", key, *words, "steps=6")
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["before"]["reward"] == report["after"]["reward"] >= 10


def test_a_change_to_a_rewards_neighbour_makes_a_new_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = arguments("grpo", "", reward_key(tmp_path, f"from helper import SCALE\n{SCALED}"))
    folders = []
    for scale in (1, 20):
        write(tmp_path, {"helper.py": f"SCALE = {scale}"})
        folders.append(call("grpo", *words).folder)
    assert folders[0] != folders[1] and "has changed" in capsys.readouterr().err


def test_an_edited_script_gets_a_folder_of_its_own_and_may_resume_the_old(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    config, *words = arguments("grpo", "")
    first = call("grpo", config, *words).folder
    source = (ROOT / "grpo.py").read_text().replace("-torch.minimum(plain, clipped)", "-plain")
    (tmp_path / "mine.py").write_text(source)
    mine = plugins.load_file("mine.py", "script")
    assert load_config(mine.Config, [config, *words]).folder != first
    assert "the script has changed" in capsys.readouterr().err
    plugins.forget()
    assert plainloop.run("mine.py", first, steps=5)["step"] == 5


def test_chinese_is_readable_in_the_samples(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "你好", "completion": "Привет"}])
    run("sft", tmp_path / "run", f"data={data}", "eval_every=0")
    assert '"你好", "completion": "Привет"' in (tmp_path / "run/samples.jsonl").read_text("utf-8")


def test_wandb_keeps_redone_steps_and_hears_of_a_crash(tmp_path, monkeypatch):
    seen = []
    session = SimpleNamespace(
        define_metric=lambda *_, step_metric: seen.append(step_metric),
        log=lambda metrics: seen.append(metrics["step"]),  # W&B's `step=` would drop redone ones
        finish=lambda exit_code: seen.append(f"exit {exit_code}"),
    )
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: session))
    source = "def f(trainer_state): return [i / (1 - trainer_state.global_step) for i in range(8)]"
    words = [reward_key(tmp_path, source), "wandb_project=p", "eval_every=0"]
    assert "ZeroDivision" in refusal(run, "grpo", tmp_path / "run", *words)
    assert seen == ["step", 1, "exit 1"]


def test_nested_yaml_aliases_are_refused_at_once(tmp_path):
    levels = [f"  l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]" for n in range(9)]
    (tmp_path / "c.yaml").write_text("\n".join(["task_args:", "  l0: &l0 [x]", *levels]))
    assert "aliases" in refusal(load_config, grpo.Config, [f"{tmp_path}/c.yaml"])


def test_a_gzip_of_many_legal_rows_is_refused_against_a_stated_limit(tmp_path):
    row = json.dumps({"prompt": "x" * 10**6}).encode() + b"\n"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(row) * 100)
    assert "limit of 200 times its size" in refusal(read_rows, tmp_path / "a.jsonl.gz")


def test_the_row_limit_says_that_it_counts_a_row_as_it_is_written(tmp_path):
    row = {"prompt": "中" * 700_000}
    assert "as it is written" in refusal(read_rows, write_rows(tmp_path / "a.jsonl", [row]))
    (tmp_path / "a.jsonl").write_text(json.dumps(row, ensure_ascii=False), "utf-8")
    assert read_rows(tmp_path / "a.jsonl") == [row]


def test_long_chinese_overrides_name_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [f"{key}={'中' * 50}" for key in ("system_prompt", "prompt_template", "answer_column")]
    folder = load_config(sft.Config, ["sft_char", *words]).folder
    folder.mkdir(parents=True)
    assert "中" in folder.name


@pytest.mark.slow
def test_offline_a_cached_model_loads_and_missing_weights_are_blamed_on_the_hub(
    checkpoint, tmp_path, monkeypatch
):
    import huggingface_hub

    repo = tmp_path / "models--lab--model"
    snapshot = shutil.copytree(checkpoint("llama"), repo / "snapshots" / ("a" * 40))
    write(repo, {"refs/main": "a" * 40})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.weight_files("lab/model") == [snapshot / "model.safetensors"]
    (snapshot / "model.safetensors").unlink()
    hub.download.cache_clear()
    message = refusal(hub.weight_files, "lab/model")
    hub.download.cache_clear()
    assert "the hub did not supply it" in message and "Pickled" not in message


@pytest.mark.slow
def test_an_adapter_whose_base_cannot_be_had_says_how_to_name_another(checkpoint, tmp_path):
    words = [f"model={checkpoint('llama')}", "steps=1", "eval_every=0"]
    final = call("sft", "sft_hf", *words, f"out_dir={tmp_path}/one").folder / "final"
    base = edited(checkpoint("llama"), tmp_path, quantization_config={"quant_method": "gptq"})
    for name in (str(base), "/gone/base-bnb-4bit"):
        settings = json.loads((final / "adapter_config.json").read_text())
        settings["base_model_name_or_path"] = name
        (final / "adapter_config.json").write_text(json.dumps(settings))
        message = refusal(call, "sft", "sft_hf", f"model={final}", f"out_dir={tmp_path}/two")
        assert f"model=BASE adapter={final}" in message


def test_every_page_that_the_code_names_exists():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("[imp]*/**/*.py"), *ROOT.glob("[ct]*/*.y*ml")]
    named = {name for path in sources for name in re.findall(r"docs/\S+?\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_exactly_one_rank_speaks_whatever_the_timing(tmp_path, monkeypatch):
    spoke = []
    for rank in (1, 0, 2):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        spoke.append(launch.is_first_to_speak())
    assert spoke == [True, False, False]


def test_the_docs_say_what_solution_str_holds():
    assert "`solution_str` is the reply alone" in (ROOT / "docs/rewards.md").read_text()


# --------------------------------------------------------------------------------------------------
# More of the same kinds


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "Which?", "completion": ["leek", "kale"]}, "list"),
        (
            {
                "messages": [said("user", "a"), said("assistant", "b")],
                "problem": "a",
                "solution": "c",
            },
            "solution",
        ),
        ({"messages": [said("user", "a"), said("assistant", "b", weight=0.5)]}, "weight"),
        ({"question": "Which?", "choices": ["a", "b"], "answer": "a"}, "choices"),
    ],
)
def test_a_row_that_would_be_taught_in_part_is_refused(row, named, prepared):
    assert named in refusal(prepared, sft, [row])


def test_nan_from_a_reward_is_refused(tmp_path):
    key = reward_key(tmp_path, "def f(texts): return [float('nan')] * len(texts)")
    assert "reward/f returned nan" in refusal(run, "grpo", tmp_path / "run", key)


@pytest.mark.slow
def test_a_stale_index_and_a_null_quantization_config_are_passed_over(checkpoint, tmp_path):
    folder = edited(checkpoint("llama"), tmp_path, quantization_config=None)
    shutil.copy(checkpoint("qwen2") / "model.safetensors.index.json", folder)
    cfg = sft.Config(model=str(folder), out_dir=f"{tmp_path}/run")
    loading.load_tokenizer(cfg, None)
    assert loading.load_model(cfg, None, CPU).config["model_type"] == "llama"


@pytest.mark.slow
def test_a_tuned_base_model_stops_at_its_turns_end_in_transformers(checkpoint, tmp_path):
    from transformers import GenerationConfig

    base = edited(checkpoint("llama"), tmp_path, eos_token_id=3)
    (base / "generation_config.json").write_text('{"eos_token_id": 3, "temperature": 1.0}')
    folder = call("sft", "sft_hf", f"model={base}", "steps=1", f"out_dir={tmp_path}/run").folder
    call("sft", folder, "mode=export")
    assert sorted(GenerationConfig.from_pretrained(folder / "export").eos_token_id) == [0, 3]


def test_a_command_whose_data_has_changed_does_not_score_an_untrained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": str(i)} for i in range(3)]
    words = arguments("grpo", "", f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", VARIED)
    assert logged(call("grpo", *words).folder, "step")
    write_rows(tmp_path / "rows.jsonl", rows[:2])
    assert "different data" in refusal(call, "grpo", *words, "mode=eval")


@pytest.mark.parametrize("script", ["sft", "grpo"])
@pytest.mark.parametrize(
    "row",
    [{"completion": "b", "label": label} for label in ("bad", "No", 0.0, False)]
    + [{"output": "b", "kto_tag": False}],
)
def test_a_reply_that_is_marked_bad_is_neither_taught_nor_an_answer(script, row, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"} | row])
    assert "for kto.py" in refusal(run, script, tmp_path / "run", f"data={data}")


@pytest.mark.parametrize(
    ("word", "taught"),
    [("ignore_columns=[label]", "b"), ("answer_column=label", "no")]
    + [("completion_template=say {label}", "say no")],
)
def test_a_key_settles_what_a_label_is(word, taught, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b", "label": "no"}])
    run("sft", tmp_path / "run", f"data={data}", word, "steps=1")
    assert lines(tmp_path / "run/samples.jsonl")[0]["completion"] == taught


def test_a_cell_in_a_json_reply_stays_text_unless_it_spells_a_json_value():
    values = {"12": 12, "-1.5": -1.5, "True": True, "false": False, "[1, 2]": [1, 2]}
    values |= {"{'a': None}": {"a": None}}
    texts = ["1,234", "1_0", "0x10", "007", "...", "{1, 2}", "NaN", "'a'", "1+2j", "1.2.3", ""]
    for cell, wanted in [*values.items(), *zip(texts, texts, strict=True)]:
        row = Row({"x": cell}, "here")
        row.from_table = True
        reply = column_layouts.fill('{"x": {x}}', row, "completion_template")
        assert reply == json.dumps({"x": wanted})


@pytest.mark.slow
def test_a_data_sets_rows_have_the_limits_of_a_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file_formats, "MAX_ROW", 50)
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", [{"text": "a"}, {"text": "a" * 51}])
    message = refusal(run, "sft", tmp_path / "run", f"data=hub:{tmp_path}/set")
    assert "row 2: the row" in message and "limit" in message
