"""A run learns what the file says, or it is refused, with the key that settles it."""

import gzip
import json
import re
import shutil
import sys
from datetime import date
from decimal import Decimal
from types import SimpleNamespace

import pytest
from helpers import (
    CPU,
    ROOT,
    VARIED,
    arguments,
    call,
    chats_of,
    job_of,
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
import sft
from plainloop.inputs import classifier, column_templates, file_formats
from plainloop.inputs.row import Row
from plainloop.models import hub, tensor_files
from plainloop.plumbing import launch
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
        assert answers.answer(["18", "9"], [gold] * 2) == [1, 0]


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
    assert job_of(cfg).starting_model().config["model_type"] == "llama"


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
        reply = column_templates.fill('{"x": {x}}', row, "completion_template")
        assert reply == json.dumps({"x": wanted})


@pytest.mark.slow
def test_a_data_sets_rows_have_the_limits_of_a_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file_formats, "MAX_ROW", 50)
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", [{"text": "a"}, {"text": "a" * 51}])
    message = refusal(run, "sft", tmp_path / "run", f"data=hub:{tmp_path}/set")
    assert "row 2: the row" in message and "limit" in message


def saved(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def taught(tmp_path, rows, *words):
    """The replies that sft.py would be taught, from rows or from a CSV's text."""
    if isinstance(rows, str):
        rows = saved(tmp_path / "rows.csv", rows)
    elif isinstance(rows, list):
        rows = write_rows(tmp_path / "rows.jsonl", rows)
    words = arguments("sft", tmp_path / "run", f"data={rows}", "eval_every=0", *words)
    data = chats_of(load_config(sft.Config, words))
    return [row["completion"] for row in data.train]


def test_a_label_does_not_stand_in_for_a_blank_reply_or_answer(tmp_path):
    table = "prompt,response,label\nq1,a,sales\nq2,,billing\n"
    assert taught(tmp_path, table, "max_dropped=0.5") == ["a"]
    assert "is empty" in refusal(taught, tmp_path, "prompt,response,label\nq1,,sales\n")
    data = saved(tmp_path / "sums.csv", "question,answer,label\nq1,1,easy\nq2,,hard\n")
    words = [f"data={data}", "rewards={answer: 1}"]
    message = refusal(run, "grpo", tmp_path / "run", *words)
    assert "the answer is empty" in message and "line 3" in message


@pytest.mark.parametrize("column", ["answer", "label"])
def test_indices_become_letters_as_floats_beside_a_gap_and_in_a_template(column, tmp_path):
    rows = [{"question": f"q{i}", "choices": ["x", "y"], column: i} for i in (0.0, None, 1.0)]
    words = ["prompt_template={question} {choices}", "max_dropped=0.4"]
    assert taught(tmp_path, rows, *words) == ["A", "B"]
    assert taught(tmp_path, [{"label": 0} | row for row in rows], *words) == ["A", "B"]
    reply = f"completion_template=It is {{{column}}}."
    assert taught(tmp_path, rows, *words, reply) == ["It is A.", "It is B."]


def test_a_template_on_pairs_is_followed_or_refused(tmp_path):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert taught(tmp_path, [pair], "completion_template={chosen}!") == ["a!"]
    whole = {side: [said("user", "q"), said("assistant", side)] for side in ("chosen", "rejected")}
    for word in ("prompt_template={prompt}", "answer_column=chosen"):
        assert taught(tmp_path, [pair | whole], word) == ["chosen"]
    message = refusal(taught, tmp_path, [pair | whole], "prompt_template=About {prompt}")
    assert "bring their own prompt" in message


def test_a_system_column_does_not_undo_chat_false(tmp_path):
    rows = [{"prompt": "q", "completion": "a", "system": "s"}]
    assert "system column" in refusal(taught, tmp_path, rows, "chat=false")
    assert taught(tmp_path, rows, "chat=false", "ignore_columns=[system]") == ["a"]


def test_joined_tables_one_message_in_a_cell_and_json_that_is_no_chat(tmp_path):
    assert taught(tmp_path, '\ufeff"prompt",output\nq,a\n' * 2) == ["a", "a"]
    assert taught(tmp_path, "prompt,output\nq,\"{'from': 'gpt', 'value': 'a'}\"\n") == ["a"]
    job = "{'role': 'developer', 'name': 'x'}"
    assert taught(tmp_path, f'prompt,output\nq,"{job}"\n') == [job]
    replies = ['[{"from": "NYC", "to": "LAX"}]', '{"role": "user", "content": "x"}']
    assert taught(tmp_path, [{"prompt": "q", "output": reply} for reply in replies]) == replies


@pytest.mark.slow
def test_parquets_decimals_and_dates_are_taught_as_they_read(tmp_path):
    import pandas

    path = tmp_path / "rows.parquet"
    columns = {"prompt": ["q"], "answer": [Decimal("18.50")], "day": [date(2020, 1, 2)]}
    pandas.DataFrame(columns).to_parquet(path)
    assert taught(tmp_path, path) == ["18.50"]
    assert taught(tmp_path, path, "answer_column=day") == ["2020-01-02"]
    template = 'completion_template={"sum": {answer}, "day": {day}}'
    assert taught(tmp_path, path, template) == ['{"sum": 18.5, "day": "2020-01-02"}']


def test_a_folders_testing_file_is_not_trained_on(tmp_path):
    (tmp_path / "set").mkdir()
    for name in ("training", "testing"):
        write_rows(tmp_path / f"set/{name}.jsonl", [{"prompt": name}])
    assert "shards of one set" in refusal(read_rows, tmp_path / "set")


def test_scored_replies_that_make_no_pair_count_as_dropped(tmp_path, capsys):
    rows = [{"prompt": f"q{i}", "response": "a", "score": 1} for i in range(5)]
    rows += [{"prompt": "q0", "response": text, "score": -n} for n, text in enumerate(["b", ""])]
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "eval_every=0", "pairing=plain"]
    words += ["weighting=none"]
    message = refusal(run, "lm_dpo", tmp_path / "run", *words, "max_dropped=0.5")
    assert "4 dropped: its prompt gave no pair" in message
    run("lm_dpo", tmp_path / "run", *words, "max_dropped=1")
    assert "of 6 training rows to pair, 4 dropped" in capsys.readouterr().err
    assert [pair["rejected"] for pair in lines(tmp_path / "run/pairs.jsonl")] == ["b"]


def test_a_part_of_weight_0_does_not_score_an_unscored_sample(tmp_path):
    source = "def f(texts): return [None, -1, -2, -3] * 2\ndef g(texts): return [5] * 8"
    file = saved(tmp_path / "r.py", source)
    words = [f"rewards={{{file}:f: 1, {file}:g: 0}}", "steps=1", "eval_every=0"]
    run("grpo", tmp_path / "run", *words)
    assert [one["reward"] for one in lines(tmp_path / "run/samples.jsonl")][:2] == [None, -1]


def test_rewards_read_what_reset_added_to_the_prompt(tmp_path):
    source = """
        class Game:
            def reset(self): return "2+2"
            def step(self, text): return None
        def f(prompts, rows):
            assert prompts == [row["prompt"] for row in rows] == ["Solve 2+2"] * 8
            return list(range(8))
    """
    words = [reward_key(tmp_path, source), f"environment={tmp_path}/r.py:Game", "eval_every=0"]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Solve "}])
    run("grpo", tmp_path / "run", *words, f"data={data}", "steps=2")
    assert logged(tmp_path / "run", "reward") == [3.5, 3.5]


def test_a_column_that_reset_cannot_see_does_not_part_a_prompts_rows(tmp_path):
    source = """
        class Game:
            def reset(self): pass
            def step(self, text): pass
    """
    write(tmp_path, {"game.py": source})
    rows = [{"prompt": f"q{i // 3}", "id": i} for i in range(60)]
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "eval_size=6"]
    words = arguments("grpo", tmp_path / "run", *words, f"environment={tmp_path}/game.py:Game")
    job = job_of(load_config(grpo.Config, words))
    grpo.read_setup(job.cfg, job)
    data = job.data
    trained = {row["prompt"] for row in data.train}
    assert len(data.held_out) in (3, 6, 9) and trained.isdisjoint(
        row["prompt"] for row in data.held_out
    )


def test_kto_reads_a_weight_unless_it_is_told_to_ignore_it(tmp_path):
    def first_norm(name, weights, *words):
        text = f"prompt,completion,label,weight\nq,a,1,{weights[0]}\nr,b,0,{weights[1]}\n"
        data = saved(tmp_path / f"{name}.csv", text)
        run("kto", tmp_path / name, f"data={data}", "eval_every=0", "steps=1", *words)
        return logged(tmp_path / name, "grad_norm")[0]

    equal = first_norm("equal", [2, 2])
    assert first_norm("ignored", [1, 9], "ignore_columns=[weight]") == equal
    assert first_norm("unequal", [1, 9]) != pytest.approx(equal, rel=1e-3)


def test_gold_with_a_tools_result_in_it_is_refused(tmp_path):
    rows = [{"prompt": "1+2=", "completion": "<calc>1+2<stop>3<stop>3"}]
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "inject_gold=true"]
    assert "dropped: inject_gold would teach" in refusal(run, "grpo", tmp_path / "run", *words)


@pytest.mark.slow
def test_a_reward_model_learns_at_the_token_where_it_is_later_read(checkpoint, tmp_path):
    words = [f"model={checkpoint('llama')}", "task=sums", "warm_steps=null", "pool_size=3"]
    folder = run("reward_model", tmp_path / "run", *words, "lr=0.01").folder
    held_out = [one for one in lines(folder / "samples.jsonl") if one["step"] == 4][-2:]
    call("reward_model", folder, "mode=sample", f"eval_data={folder}/eval_pairs.jsonl")
    for one, asked in zip(held_out, lines(folder / "answers.jsonl"), strict=True):
        in_training = [one["chosen_score"], one["rejected_score"]]
        assert asked["scores"] == pytest.approx(in_training, abs=1e-4) and any(in_training)


@pytest.mark.slow
def test_a_long_text_fits_a_roberta_whose_tokenizer_states_no_length(checkpoint, tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "num_labels": 1}
    config = transformers.RobertaConfig(vocab_size=300, max_position_embeddings=34, **sizes)
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(checkpoint("llama")).save_pretrained(tmp_path)
    reward = classifier.as_reward(str(tmp_path), grpo.Config(), CPU, "auto")
    short, long = reward([{"prompt": "q" * n} for n in (100, 200)], ["a", "a"])
    assert short == long


def test_a_flow_model_may_have_torchs_encoder_layer_a_part_named_score_and_complex_numbers(
    tmp_path,
):
    source = """
        import torch
        from torch import nn

        class Flow(nn.Module):
            latent_shape, sample_rate = (4, 8), 8000
            def __init__(self):
                super().__init__()
                self.score = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
                self.register_buffer("turns", torch.ones(2, dtype=torch.complex64))
            def encode_text(self, prompts): return None
            def velocity(self, x, t, condition): return self.score(x)
            def decode(self, latents): return latents.flatten(1).tanh()

        def build(): return Flow()
    """
    write(tmp_path, {"flow.py": source})
    for rank in (0, 2):
        words = [f"model={tmp_path}/flow.py", f"lora_rank={rank}", "ema=false"]
        words += ["rewards={coin_flip: 1}"]
        folder = run("flow_dpo", tmp_path / str(rank), *words).folder
        # Sampling takes no gradient, so it must not go past the adapter.
        assert len(set(logged(folder, "variety", "eval"))) == 3
        call("flow_dpo", folder, "mode=export")
        assert "turns" in tensor_files.Saved(folder / "export/model.safetensors")


def test_a_captioned_folder_is_only_sampled_a_few_times(tmp_path):
    (tmp_path / "clips").mkdir()
    for split in ("train", "test"):
        rows = [{"caption": f"a beep {split} {i}"} for i in range(6)]
        write_rows(tmp_path / f"clips/{split}_metadata.jsonl", rows)
    run("flow_dpo", tmp_path / "run", f"data={tmp_path}/clips", "mode=sample")
    assert len(list(tmp_path.glob("run/audio/sample-1/*.wav"))) == 4
