"""A tiny random checkpoint of each family, in the shape of its published config.

Only the sizes are shrunk. The pattern of layers, which heads are wider or fewer, the kind of RoPE,
and what is shared, tied or capped are as in the checkpoint that the comment names.
"""

import copy
import shutil

from helpers import randomise

BASE = {"vocab_size": 304, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
BASE |= {"eos_token_id": 3, "bos_token_id": 1, "pad_token_id": 0}
HEADS = BASE | {"head_dim": 16}  # which is not the width over the heads
TIED = {"tie_word_embeddings": True}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 64}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


def sliding(local, repeats=1):
    """So many layers with a window for each one without."""
    pattern = ["sliding_attention"] * local + ["full_attention"]
    return layers(*pattern * repeats) | {"sliding_window": 4}


def towered(text, vision, **outer):
    return {"text_config": text, "vision_config": vision, **outer}


TOWER = {"hidden_size": 16, "intermediate_size": 16}
SIGLIP = TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28}
SIGLIP |= {"patch_size": 14}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
LINEAR = HEADS | layers(*["linear_attention"] * 3, "full_attention")
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QUARTER_ROPE = ROPE | {"partial_rotary_factor": 0.25}
MROPE = QUARTER_ROPE | {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
QWEN35 = LINEAR | {"rope_parameters": MROPE}
QWEN35_MOE = {key: QWEN35[key] for key in QWEN35.keys() - {"intermediate_size"}} | SHARED_EXPERT
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"num_position_embeddings": 16}

GEMMA3 = HEADS | sliding(5) | {"query_pre_attn_scalar": 16}
GEMMA3_ROPE = {"full_attention": ROPE | {"rope_type": "linear", "factor": 8.0}}
GEMMA3_27B = GEMMA3 | {"rope_parameters": GEMMA3_ROPE | {"sliding_attention": ROPE}}
GEMMA3_27B |= {"query_pre_attn_scalar": 21}
GEMMA4 = HEADS | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
GEMMA4 |= {"vocab_size_per_layer_input": 304}
GEMMA4_E2B = GEMMA4 | sliding(2, repeats=2) | {"num_key_value_heads": 1, "num_kv_shared_layers": 3}
GEMMA4_E2B |= {"hidden_size_per_layer_input": 4, "use_double_wide_mlp": True}
GEMMA4_26B = GEMMA4 | sliding(2) | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_26B |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_26B |= {"moe_intermediate_size": 16}
GEMMA4_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
GEMMA4_TOWER |= {"num_key_value_heads": 2, "position_embedding_size": 16}

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0] * 3, "long_factor": [2.0, 4.0, 8.0]}
PHI4_MINI = BASE | TIED | {"original_max_position_embeddings": 256, "sliding_window": 1024}
PHI4_MINI |= {"partial_rotary_factor": 0.75, "rope_parameters": LONGROPE}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1}
MAMBA |= {"mamba_chunk_size": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA |= {"shared_intermediate_size": 32, "position_embedding_type": "nope"}
GRANITE = BASE | TIED | {"logits_scaling": 8.0, "embedding_multiplier": 12.0}
GRANITE |= {"residual_multiplier": 0.22, "attention_multiplier": 0.1}
ALL_KEY_HEADS = {"num_key_value_heads": 4}
GPT2 = {key: BASE[key] for key in BASE.keys() - {"intermediate_size", "num_key_value_heads"}}

FAMILIES = {  # by model_type, with a suffix where there are two of one type
    "qwen2": BASE | TIED,  # Qwen2.5-1.5B
    "qwen3": HEADS,  # Qwen3-8B
    "llama": HEADS | {"rope_parameters": LLAMA3_ROPE},  # Llama-3.1-8B
    "qwen3_moe": HEADS | EXPERTS | {"norm_topk_prob": True},  # Qwen3-30B-A3B
    "qwen3_5_text": QWEN35 | TIED,  # Qwen3.5-2B, saved without its tower
    "qwen3_5": towered(QWEN35, QWEN_TOWER),  # Qwen3.5-9B
    "qwen3_5_moe": towered(QWEN35_MOE, QWEN_TOWER),  # Qwen3.5-35B-A3B
    "qwen3_next": LINEAR | SHARED_EXPERT | {"rope_parameters": QUARTER_ROPE},  # Qwen3-Next-80B
    "qwen3_vl": towered(  # Qwen3-VL-8B
        HEADS | {"rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    # gemma-2-2b. A cap of 50 would not show in so small a model.
    "gemma2": HEADS | sliding(1) | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 0.5},
    "gemma3_text": GEMMA3 | {"num_key_value_heads": 1},  # gemma-3-1b
    "gemma3": towered(GEMMA3_27B, SIGLIP, mm_tokens_per_image=4, image_token_index=303),
    "gemma4": towered(GEMMA4_E2B, GEMMA4_TOWER),
    "gemma4 moe": towered(GEMMA4_26B, GEMMA4_TOWER),
    "smollm3": BASE | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},  # SmolLM3-3B
    "phi3": BASE,  # phi-4
    "phi3 longrope": PHI4_MINI,
    "mistral": BASE | {"sliding_window": 4},  # Mistral-7B-v0.1
    "mistral3": towered(  # Mistral-Small-3.1
        HEADS | {"model_type": "mistral", "sliding_window": None},
        SIGLIP | {"model_type": "pixtral", "head_dim": 8},
    ),
    "gpt_oss": HEADS  # gpt-oss-20b
    | sliding(1)
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "lfm2": BASE  # LFM2-1.2B
    | layers("conv", "conv", "full_attention", "conv")
    | {"block_auto_adjust_ff_dim": False},
    "olmo2": BASE | ALL_KEY_HEADS,  # OLMo-2-7B
    "olmo3": BASE | ALL_KEY_HEADS | sliding(3) | {"rope_parameters": YARN},  # Olmo-3-7B
    "granite": GRANITE,  # granite-3.3-2b
    "granitemoehybrid": GRANITE | MAMBA | layers("mamba", "attention", "mamba"),  # 4.0-h-tiny
    "gpt2": GPT2,
}
# Two that cannot take flat rows. The first takes a cache of fixed size, and the second does not.
OTHERS = {"stablelm": BASE, "bloom": GPT2}


def build(name, checkpoint, folder):
    import transformers

    keys = copy.deepcopy((FAMILIES | OTHERS)[name])
    config = transformers.AutoConfig.for_model(name.split()[0], **keys)
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in keys:
        auto = transformers.AutoModelForImageTextToText
    randomise(auto.from_config(config)).save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(checkpoint("llama") / file, folder / file)
    return folder
