"""The key chat_template."""

import json
import shutil

import pytest
from conftest import TEMPLATE
from helpers import call, job_of, logged, refusal, write_rows
from test_chat import CALL, said

import sft
from plainloop.models import template_files
from plainloop.plumbing.config import load_config

# It writes calls, and ends a turn with a token that the checkpoint does not stop at.
WITH_CALLS = (
    "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant: {% endif %}"
)
EOT = 3
CHAT = [
    said("user", "Rain?"),
    said("assistant", "", tool_calls=[CALL]),
    said("tool", "no"),
    said("assistant", "No."),
]


@pytest.fixture
def words(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls.jinja").write_text(WITH_CALLS)
    write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    shutil.copytree(checkpoint("gpt2"), "base")
    return ["model=base", "data=rows.jsonl", "eval_every=0", "device=cpu", "rows_per_step=1"]


def taught(*words):
    cfg = load_config(sft.Config, words)
    job = job_of(cfg)
    [row] = sft.read_chats(cfg, job).train
    return job.encoder.marked(row.replies[0], row.taught)


def test_the_advice_leads_to_a_run_that_teaches_the_calls(words, tmp_path):
    message = refusal(taught, *words)
    assert "chat_template=" in message and "ignore_columns" not in message
    assert "is empty" in refusal(taught, *words, "ignore_columns=[tools, tool_calls]")

    wanted = "[[weather()<|eot|>]]<|start|>tool: no<|eot|><|start|>assistant: [[No.<|eot|>]]"
    assert taught(*words, "chat_template=calls.jinja") == wanted
    (tmp_path / "other").mkdir()
    (tmp_path / "other/tokenizer_config.json").write_text(json.dumps({"chat_template": WITH_CALLS}))
    assert taught(*words, "chat_template=other") == wanted


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in", "failed"),
        ("", "has no chat template"),
        ("Hello", "each message"),
        (WITH_CALLS.replace("<|eot|>", "<|im_end|>"), "no token of the model's"),
    ],
)
def test_a_template_that_does_not_suit_is_refused(source, cause, words, tmp_path):
    (tmp_path / "calls.jinja").write_text(source)
    assert cause in refusal(taught, *words, "chat_template=calls.jinja")


def test_a_models_template_for_tools_serves_for_tools():
    import jinja2

    source = template_files.as_one({"default": "plain\n", "tool_use": "\ncalls"})
    template = jinja2.Template(source, trim_blocks=True)
    assert [template.render(tools=tools) for tools in (None, [1])] == ["plain", "\ncalls"]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_is_tied_to_the_contents_and_its_results_inherit_them(rank, words, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    first = [*words, "chat_template=calls.jinja", f"lora_rank={rank}", "out_dir=first"]
    call("sft", *first, "steps=1")
    (tmp_path / "calls.jinja").write_text(TEMPLATE)
    assert "different chat_template" in refusal(call, "sft", *first, "steps=2")
    (tmp_path / "calls.jinja").rename("plain.jinja")
    other = ["first", "mode=export", "chat_template=plain.jinja"]
    assert "would ignore chat_template" in refusal(call, "sft", *other)

    call("sft", *first, "steps=2")
    assert logged(tmp_path / "first", "step") == [1, 2]
    call("sft", "first", "mode=eval", "eval_data=rows.jsonl", "max_new_tokens=2")
    call("sft", "first", "mode=export")
    second = ["model=first/final", *words[1:], "out_dir=second", "steps=1"]
    call("sft", *second)
    call("sft", "second", "mode=export")
    for result in ("first/final", "first/export", "second/export"):
        assert AutoTokenizer.from_pretrained(result).chat_template == WITH_CALLS
        assert EOT in GenerationConfig.from_pretrained(result).eos_token_id
