"""A tiny random checkpoint of each model family, against transformers and peft."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import (
    CPU,
    VARIED,
    assert_same_gradient,
    call,
    logged,
    logits_of,
    randomise,
    refusal,
    write_rows,
)
from safetensors.torch import load_file
from test_hub import edited, load

from plainloop import common
from plainloop.models import loading, lora, sampler, transformers_lm
from plainloop.models.saving import network
from plainloop.models.tokenizer import HFTokenizer

pytestmark = pytest.mark.slow
BASE = {"vocab_size": 304, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
BASE |= {"eos_token_id": 3, "bos_token_id": 1, "pad_token_id": 0}
HEADS = BASE | {"head_dim": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
LINEAR = HEADS | {"layer_types": ["linear_attention", "full_attention"]}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HALF_ROPE = ROPE | {"partial_rotary_factor": 0.5}
QWEN35 = LINEAR | {"rope_parameters": HALF_ROPE | {"mrope_section": [2, 1, 1]}}
QWEN35_MOE = {key: QWEN35[key] for key in QWEN35.keys() - {"intermediate_size"}} | SHARED_EXPERT
TOWER = {"hidden_size": 16, "intermediate_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"num_position_embeddings": 16}
SIGLIP = TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28}
SIGLIP |= {"patch_size": 14}
GEMMA4 = HEADS | SLIDING | {"global_head_dim": 16, "final_logit_softcapping": 30.0}
GEMMA4 |= {"vocab_size_per_layer_input": 304, "hidden_size_per_layer_input": 4}
GEMMA4_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
GEMMA4_TOWER |= {"num_key_value_heads": 2, "position_embedding_size": 16}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = HALF_ROPE | {
    "rope_type": "longrope",
    "short_factor": [1.0] * 2,
    "long_factor": [2.0, 8.0],
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1}
MAMBA |= {"mamba_chunk_size": 8, "layer_types": ["mamba", "attention"], "num_local_experts": 0}
MAMBA |= {"num_experts_per_tok": 0, "shared_intermediate_size": 32}
GRANITE = {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}


def towered(text, vision, **outer):
    return {"text_config": text, "vision_config": vision, **outer}


FAMILIES = {  # by model_type, with a suffix where there are two of one type
    "qwen2": BASE,
    "qwen3": HEADS,
    "llama": HEADS | {"rope_parameters": LLAMA3_ROPE},
    "qwen3_moe": HEADS | EXPERTS,
    "qwen3_5_text": QWEN35,
    "qwen3_5": towered(QWEN35, QWEN_TOWER),
    "qwen3_5_moe": towered(QWEN35_MOE, QWEN_TOWER),
    "qwen3_next": LINEAR | SHARED_EXPERT,
    "qwen3_vl": towered(
        HEADS | {"rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "gemma2": HEADS | SLIDING,
    "gemma3_text": HEADS | SLIDING,
    "gemma3": towered(HEADS | SLIDING, SIGLIP, mm_tokens_per_image=4, image_token_index=303),
    "gemma4": towered(GEMMA4, GEMMA4_TOWER),
    "smollm3": BASE | {"no_rope_layers": [1, 0]},
    "phi3": BASE,
    "phi3 longrope": BASE
    | {"original_max_position_embeddings": 256, "partial_rotary_factor": 0.5}
    | {"rope_parameters": LONGROPE},
    "mistral": HEADS | {"sliding_window": None},
    "mistral3": towered(
        HEADS | {"model_type": "mistral"}, SIGLIP | {"model_type": "pixtral", "head_dim": 8}
    ),
    "gpt_oss": HEADS | SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": BASE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "olmo2": BASE,
    "olmo3": BASE | SLIDING,
    "granite": BASE | GRANITE | {"attention_multiplier": 0.1},
    "granitemoehybrid": BASE | MAMBA | {"logits_scaling": 8.0},
}
FLAT = "qwen2 qwen3 llama qwen3_moe qwen3_vl smollm3 phi3 mistral olmo2 granite".split()
FLAT += ["phi3 longrope"]  # the others have a window, a cap, sinks or a state
PROMPTS = [[5, 6, 7, 8, 9, 12, 13], [5, 6, 7, 8, 9, 12, 13], [20, 21]]
IDS = torch.arange(20, 32)[None]


def build(name, checkpoint, folder):
    import transformers

    config = transformers.AutoConfig.for_model(name.split()[0], **copy.deepcopy(FAMILIES[name]))
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in FAMILIES[name]:
        auto = transformers.AutoModelForImageTextToText
    randomise(auto.from_config(config)).save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(checkpoint("llama") / file, folder / file)
    return folder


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


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_and_its_results_load(name, checkpoint, tmp_path):
    from peft import PeftModel

    folder = build(name, checkpoint, tmp_path / "base")
    ours, theirs = load(folder), under_its_own_class(folder)
    assert ours.is_flat == (name in FLAT)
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
    trained = loading.load_model(replace(cfg, mode="eval"), None, CPU)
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


@pytest.mark.parametrize("name", ["lfm2", "gemma3_text"])
def test_the_probe_notices_what_flat_rows_would_break(name, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers_lm, "has_ordinary_attention", lambda model: True)
    assert not load(build(name, checkpoint, tmp_path)).is_flat


def test_longrope_is_held_to_its_original_context(checkpoint, tmp_path):
    folder = build("phi3 longrope", checkpoint, tmp_path)
    assert loading.load_tokenizer(loading.LMConfig(model=str(folder)), None).context == 256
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
