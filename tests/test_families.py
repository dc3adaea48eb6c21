"""A tiny random checkpoint of each model family, against transformers and peft."""

import json
from unittest import mock

import pytest
import torch
from families import FAMILIES, OTHERS, build
from helpers import (
    VARIED,
    assert_same_gradient,
    call,
    job_of,
    logged,
    logits_of,
    randomise,
    refusal,
    write_rows,
)
from safetensors.torch import load_file
from test_hub import edited, load

from plainloop import common
from plainloop.models import (
    flat_layers,
    loading,
    lora,
    sampler,
    transformers_lm,
    transformers_loading,
)
from plainloop.models.saving import network
from plainloop.models.tokenizer import HFTokenizer
from plainloop.plumbing.language import LMConfig
from plainloop.plumbing.launch import run_main

pytestmark = pytest.mark.slow
PROMPTS = [[5, 6, 7, 8, 9, 12, 13], [5, 6, 7, 8, 9, 12, 13], [20, 21]]
IDS = torch.arange(20, 32)[None]


def under_its_own_class(folder):
    import transformers

    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def gradient(network, loss):
    """Of the language model. A tower has none."""
    params = dict(network.named_parameters())
    params = {name: p for name, p in params.items() if p.requires_grad}
    grads = torch.autograd.grad(loss, list(params.values()), allow_unused=True)
    return {name: g for name, g in zip(params, grads, strict=True) if g is not None and g.any()}


def train(script, folder, out_dir, *words):
    rows = [{"prompt": "the cat", "chosen": "sat", "rejected": "said hello to the mat"}]
    data = write_rows(out_dir.with_suffix(".jsonl"), rows)
    words += (f"model={folder}", f"out_dir={out_dir}", f"data={data}", "steps=1", "lr=0.01")
    words += ("eval_every=0", "device=cpu", "lr_warmup=0")
    if script in ("grpo", "reinforce"):
        words += (VARIED, "prompts_per_step=1", "group_size=3", "max_new_tokens=5")
    cfg = call(script, f"{script}_hf", *words)
    assert logged(out_dir, "grad_norm")[0] > 0
    return cfg


@pytest.mark.parametrize("name", FAMILIES | OTHERS)
def test_a_family_matches_transformers_and_its_results_load(name, checkpoint, tmp_path):
    from peft import PeftModel

    folder = build(name, checkpoint, tmp_path / "base")
    ours, theirs = load(folder), under_its_own_class(folder)
    assert ours.is_flat == (name in FAMILIES) and ours.is_recordable == (name != "bloom")
    for length in (5, 70):
        replies = [torch.randint(20, 290, (n,)).tolist() for n in (length, 1, length - 2)]
        expected = []
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            logits = theirs(torch.tensor([prompt + reply]), use_cache=False).logits
            logp = logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
            expected.append(logp[range(len(reply)), reply])
        expected = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True)
        logp = ours.logprobs(PROMPTS, replies)
        torch.testing.assert_close(logp, expected, atol=1e-4, rtol=1e-4)
        assert_same_gradient(gradient(network(ours), logp.sum()), gradient(theirs, expected.sum()))

    rngs = [common.rng(0, "test", i) for i in range(3)]
    for prompt, drawn in zip(
        PROMPTS, sampler.generate(ours, HFTokenizer(folder), PROMPTS, rngs, 6), strict=True
    ):
        scored = ours.logprobs([prompt], [drawn.ids])[0].tolist()
        assert drawn.logprobs == pytest.approx(scored, abs=1e-4)

    cfg = train("grpo", folder, tmp_path / "run", "lora_rank=2")
    cfg = call("grpo", cfg.folder, "mode=export")
    trained = job_of(cfg).trained_model()
    logits = logits_of(trained, IDS)
    assert (logits - theirs(IDS).logits[0]).abs().max() > 1e-3
    exported = under_its_own_class(cfg.folder / "export")
    assert type(exported) is type(theirs)
    for other in (exported, PeftModel.from_pretrained(theirs, cfg.folder / "final")):
        torch.testing.assert_close(other(IDS).logits[0], logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "gemma4", "mistral3"]
)
def test_the_other_scripts_train_it_in_full_and_in_bfloat16_and_leave_its_tower(
    name, checkpoint, tmp_path
):
    folder = build(name, checkpoint, tmp_path / "base")
    train("lm_dpo", folder, tmp_path / "dpo", "dtype=bfloat16", "pairs_per_step=1")
    train(
        "reinforce", folder, tmp_path / "controller", "baseline=moving", "strategies=" + STRATEGIES
    )
    words = ["lora_rank=0", "activation_checkpointing=true", "weight_decay=0.1", "rows_per_step=1"]
    train("sft", folder, tmp_path / "sft", *words)
    before, after = (load_file(f / "model.safetensors") for f in (folder, tmp_path / "sft/final"))
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed and not [key for key in changed if "vis" in key or "modal" in key]


STRATEGIES = json.dumps(
    {
        name: name[0] + "{step}"
        for name in "Next Reflect Explore Decompose Summarize Recall Answer".split()
    }
)


@pytest.mark.parametrize("has_tower", [True, False])
def test_an_adapter_from_either_class_of_qwen35_loads(has_tower, checkpoint, tmp_path):
    """TRL adapts the class with the tower. Version 0.1 adapted the one without."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    folder = build("qwen3_5", checkpoint, tmp_path / "base")
    base = (
        under_its_own_class(folder) if has_tower else AutoModelForCausalLM.from_pretrained(folder)
    )
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear"))
    randomise(adapted, only="lora_B").save_pretrained(tmp_path / "adapter")
    ours = load(folder, adapter=str(tmp_path / "adapter"), lora_rank=2)
    assert lora.lora_layers(ours)
    logits = logits_of(ours, IDS)
    torch.testing.assert_close(logits, adapted(IDS).logits[0], atol=1e-4, rtol=1e-4)


def test_nested_configs_give_the_context_and_the_end_tokens(checkpoint, tmp_path):
    tokenizer = HFTokenizer(build("gemma4", checkpoint, tmp_path))
    assert tokenizer.context == 512 and 3 in tokenizer.eos_ids


def test_the_probe_notices_a_missing_logit_cap_in_bfloat16(checkpoint, tmp_path, monkeypatch):
    folder = build("gemma4", checkpoint, tmp_path)
    monkeypatch.setattr(transformers_lm.TransformersLM, "head", lambda self, h: self.hf.lm_head(h))
    assert "its logits" in refusal(lambda: load(folder, dtype="bfloat16", lora_rank=2))


def test_the_probe_notices_a_state_that_would_run_from_row_to_row(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(flat_layers, "on_flat_rows", lambda own_class: own_class)
    assert not load(build("lfm2", checkpoint, tmp_path)).is_flat


def test_a_window_that_attention_is_not_told_of_keeps_a_model_off_flat_rows(
    checkpoint, tmp_path, capsys
):
    """Granite does not pass one on. The probe's rows are too short to show so long a window."""
    folder = edited(build("granite", checkpoint, tmp_path / "base"), tmp_path, sliding_window=64)
    assert not load(folder).is_flat
    assert "padded batches, which is slower: NotImplementedError" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gemma3_text", "olmo3", "mistral", "qwen3_5", "lfm2"])
def test_a_prompt_is_read_once_in_training_and_in_sampling(name, checkpoint, tmp_path):
    folder = build(name, checkpoint, tmp_path)
    model, read = load(folder), []
    prompts, rngs = [list(range(20, 60))] * 8, [common.rng(0, "test", i) for i in range(8)]
    sampler.measure(model)
    embedding = network(model).get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    model.logprobs(prompts, [[7, 8, 9]] * 8)
    sampler.generate(model, HFTokenizer(folder), prompts, rngs, 2)
    assert read == [40 + 8 * 2, 40, 8]


def test_longrope_is_held_to_its_original_context(checkpoint, tmp_path):
    folder = build("phi3 longrope", checkpoint, tmp_path)
    assert loading.load_tokenizer(str(folder)).context == 256
    assert "LongRoPE" in refusal(load(folder).logprobs, [[5] * 250], [[6] * 10])


def test_mxfp4_is_dequantised_through_transformers(checkpoint, tmp_path, monkeypatch):
    import transformers

    plain = build("gpt_oss", checkpoint, tmp_path / "base")
    folder = edited(plain, tmp_path, quantization_config={"quant_method": "mxfp4"})
    asked = {}
    loader = transformers.AutoModelForCausalLM.from_pretrained

    def from_pretrained(_, quantization_config, **options):
        asked["dequantize"] = quantization_config.dequantize
        return loader(plain, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    load(folder)
    assert asked == {"dequantize": True}


class Loaded(Exception):
    """Ends a test at the point where transformers would read the weights."""


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_a_model_goes_straight_to_its_gpu_and_asks_the_hub_for_no_kernel(
    quantize, checkpoint, tmp_path, monkeypatch
):
    import transformers

    folder, gpu = build("gemma3_text", checkpoint, tmp_path), torch.device("cuda", 3)
    assert not network(load(folder, lora_rank=2, quantize=quantize)).use_kernels

    loader = mock.Mock(side_effect=Loaded)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", loader)
    nf4 = quantize == "nf4"
    refusal(transformers_loading.from_pretrained, folder, {}, torch.bfloat16, gpu, nf4)
    assert loader.call_args.kwargs["device_map"] == {"": gpu}
    assert loader.call_args.kwargs["use_kernels"] is False


def test_our_decoders_weights_leave_the_host_one_at_a_time(checkpoint, monkeypatch):
    weights_for, placed = loading.weights_for, []

    def watched(model, files):
        for placeholder, tensor in weights_for(model, files):
            yield placeholder, tensor
            placed.append(placeholder.is_meta and not tensor.is_meta)

    monkeypatch.setattr(loading, "weights_for", watched)
    loading.load_model(str(checkpoint("qwen3")), torch.device("meta"))  # which stands in for a GPU
    assert placed and all(placed)


def test_no_run_uses_cudnns_attention():
    inside = run_main(lambda _: torch.backends.cuda.cudnn_sdp_enabled(), LMConfig())
    assert not inside and torch.backends.cuda.cudnn_sdp_enabled()
