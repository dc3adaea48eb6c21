"""QLoRA against peft, on the same quantised model."""

import json

import pytest
import torch
from helpers import (
    VARIED,
    assert_same_gradient,
    call,
    gradients,
    logged,
    outcome,
    randomise,
    refusal,
    write_rows,
)
from test_families import build
from test_hub import load
from test_sft import DIALOGUES, tokens_by_hand

from plainloop.models.lora import lora_layers

pytestmark = pytest.mark.slow
QLORA = ["quantize=nf4", "lora_rank=4", "device=cpu"]


def quantised(folder):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel computes in bfloat16
    return model


@pytest.mark.parametrize("stored_in_4_bits", [False, True])
def test_loss_gradient_adapter_and_export_are_pefts(
    stored_in_4_bits, checkpoint, tmp_path, monkeypatch
):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = checkpoint("llama")
    tokenizer = AutoTokenizer.from_pretrained(base)
    words = [f"model={base}", *QLORA]
    if stored_in_4_bits:
        for part in (quantised(base), tokenizer):
            part.save_pretrained(tmp_path / "base")
        words = [f"model={tmp_path}/base"]
    theirs = peft.get_peft_model(quantised(base), peft.LoraConfig(r=4, target_modules="all-linear"))
    randomise(theirs, 0.05, only="lora_B").save_pretrained(tmp_path / "adapter")
    ids, labels = (torch.tensor([part]) for part in tokens_by_hand(tokenizer, DIALOGUES[0]))
    loss = theirs(ids, labels=labels).loss
    loss.backward()
    expected = {
        name.replace("base_model.model.", "hf.").removesuffix(".default.weight"): p.grad
        for name, p in theirs.named_parameters()
        if p.requires_grad
    }

    words += [f"data={write_rows(tmp_path / 'rows.jsonl', DIALOGUES[:1])}", "rows_per_step=1"]
    words += [f"adapter={tmp_path}/adapter", "eval_every=0", "lr=0.01", f"out_dir={tmp_path}/run"]
    assert_same_gradient(gradients(monkeypatch, "sft", *words)[0], expected)
    assert logged(tmp_path / "run", "loss") == pytest.approx([loss.item()], rel=1e-5)

    call("sft", tmp_path / "run", "mode=export")
    adapted = peft.PeftModel.from_pretrained(quantised(base), tmp_path / "run/final")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/export")
    torch.testing.assert_close(exported(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("script", ["grpo", "lm_dpo", "kto", "reward_model", "distill"])
def test_it_samples_and_resumes_exactly(script, checkpoint, tmp_path):
    words = [f"{script}_hf", f"model={checkpoint('qwen2')}", *QLORA, "max_new_tokens=4"]
    words += ["lr_decay=none", "eval_every=0", "show_every=1"]
    more = {"grpo": [VARIED, "beta=0.1"], "distill": [f"teacher={checkpoint('sliding')}"]}
    words += more.get(script, [])
    for name, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        call(script, *words, f"steps={steps}", f"out_dir={tmp_path / name}")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    adapted = json.loads((tmp_path / "whole/final/adapter_config.json").read_text())
    assert len(adapted["target_modules"]) == 7


@pytest.mark.parametrize("word", ["lora_rank=0", "shard=true", "vllm_urls=[http://127.0.0.1:1]"])
def test_what_it_cannot_be_combined_with_is_refused_by_name(word, checkpoint, tmp_path):
    words = ["grpo_hf", f"model={checkpoint('llama')}", "quantize=nf4", f"out_dir={tmp_path}"]
    message = refusal(call, "grpo", *words, word)
    assert "quantize=nf4 needs" in message and word.split("=")[0] in message


def test_a_quantised_vision_tower_gets_no_adapter(checkpoint, tmp_path):
    folder = build("gemma3", checkpoint, tmp_path)
    adapted = [lora_layers(load(folder, lora_rank=2, quantize=kind)) for kind in ("nf4", "none")]
    assert list(adapted[0]) == list(adapted[1]) and len(adapted[0]) == 2 * 7
