"""QLoRA against peft, on the same quantised model."""

import json

import pytest
import torch
from families import build
from helpers import (
    VARIED,
    assert_same_gradient,
    call,
    gradients,
    job_of,
    logged,
    logits_of,
    outcome,
    randomise,
    refusal,
    write_rows,
)
from safetensors.torch import load_file
from test_hub import load
from test_models import tokens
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
    assert "quantize=nf4" in message and word.split("=")[0] in message


def test_a_quantised_vision_tower_gets_no_adapter(checkpoint, tmp_path):
    folder = build("gemma3", checkpoint, tmp_path)
    adapted = [lora_layers(load(folder, lora_rank=2, quantize=kind)) for kind in ("nf4", "none")]
    assert list(adapted[0]) == list(adapted[1]) and len(adapted[0]) == 6 * 7


def one_step(folder, tmp_path, *words):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "the cat", "completion": "sat"}])
    words += (f"model={folder}", f"data={data}", "eval_every=0", "lr=0.01", "lr_decay=none")
    return call("sft", *QLORA, *words, f"out_dir={tmp_path}/run")


def with_rounded_experts(folder):
    """transformers' own 4-bit model, with each expert's weights moved to their NF4 levels."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = quantised(folder)
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.dim() == 3:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    return model


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_are_kept_in_4_bits_and_give_the_gradient_of_their_rounded_values(
    name, checkpoint, tmp_path
):
    import peft

    folder = build(name, checkpoint, tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"])
    theirs = randomise(peft.get_peft_model(with_rounded_experts(folder), config), only="lora_B")
    theirs.save_pretrained(tmp_path / "adapter")
    ours = load(folder, adapter=str(tmp_path / "adapter"), lora_rank=4, quantize="nf4")

    experts = [p for name, p in ours.named_parameters() if name.endswith("experts.down_proj")]
    for weight in experts:
        held = weight.nbytes + weight.quant_state.absmax.nbytes
        assert held / weight.quant_state.shape.numel() < 0.6
    assert len(experts) == 2

    ids = torch.tensor([tokens(12)])
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        logits = logits_of(ours, ids)
    whole = sorted(experts[0].quant_state.shape)
    assert whole not in map(sorted, shapes)  # no layer stays dequantised for the backward pass
    expected = theirs(ids).logits[0]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(y.square().sum(), [p for p in model.parameters() if p.requires_grad])
        for y, model in ((logits, ours), (expected, theirs))
    ]
    assert_same_gradient(*[dict(enumerate(each)) for each in gradients])


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4 moe", "gemma3"])
def test_an_export_has_the_trained_model_and_the_tower_as_it_came(name, checkpoint, tmp_path):
    from test_families import IDS, under_its_own_class

    folder = build(name, checkpoint, tmp_path / "base")
    cfg = call("sft", one_step(folder, tmp_path).folder, "mode=export")
    before, after = (load_file(f / "model.safetensors") for f in (folder, cfg.folder / "export"))
    tower = [key for key in before if "vis" in key or "modal" in key]
    assert tower and all(torch.equal(before[key], after[key]) for key in tower)
    assert before.keys() == after.keys()

    trained = job_of(cfg).trained_model()
    exported = under_its_own_class(cfg.folder / "export")
    torch.testing.assert_close(exported(IDS).logits[0], logits_of(trained, IDS), atol=1e-4, rtol=0)


def test_a_stored_run_that_had_16_bit_experts_keeps_them(checkpoint, tmp_path):
    folder = build("qwen3_moe", checkpoint, tmp_path / "base")
    run = one_step(folder, tmp_path, "steps=1", "quantize_experts=false").folder
    for file in (run / "run.json", run / "config.yaml"):  # as they were before the key existed
        kept = [line for line in file.read_text().split("\n") if "quantize_experts" not in line]
        file.write_text("\n".join(kept))

    assert not call("sft", run, "mode=export").quantize_experts
    before, after = (load_file(f / "model.safetensors") for f in (folder, run / "export"))
    experts = [key for key in before if ".experts." in key]
    assert experts and all(torch.equal(before[key], after[key]) for key in experts)
    assert not one_step(folder, tmp_path, "steps=2").quantize_experts
    assert len(logged(run, "loss")) == 2
