"""Checkpoints with random weights and no download, for checks of size and speed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from plainloop.models import disk, tensor_files
from plainloop.models.decoder import Decoder

END, PAD = 256, 257  # token ids

# --------------------------------------------------------------------------------------------------
# Sizes of a Llama, for `random_model`

TWO_LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# 210 million weights, so that they and not the interpreter fill the memory.
MEDIUM = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
}
QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}

# --------------------------------------------------------------------------------------------------
# Whole configs, for `random_checkpoint`. First, those for a GPU.

LLAMA_1_5B = {"model_type": "llama"} | QWEN_1_5B
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "vocab_size": 262_144,
    "tie_word_embeddings": True,
}
QWEN_3_5_2B = {  # without its vision tower, which text never passes through
    "model_type": "qwen3_5_text",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}
QWEN_3_MOE_3B = {  # Qwen3-30B-A3B's width and size of expert, with fewer of all else
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}

# For a CPU, three families at 65 to 90 million weights.
WIDE = {"hidden_size": 640, "intermediate_size": 2048, "vocab_size": 32_000}
WIDE_LLAMA = LLAMA_1_5B | WIDE | {"num_hidden_layers": 12, "num_attention_heads": 10}
WIDE_GEMMA_3 = GEMMA_3_1B | WIDE | {"num_hidden_layers": 12, "sliding_window": 128}
WIDE_QWEN_3_5 = QWEN_3_5_2B | WIDE | {"num_hidden_layers": 8, "num_attention_heads": 4}
WIDE_QWEN_3_5 |= {"head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 4}

# The same at about 12 million, where the cost of launching an operation counts for more.
NARROW = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 16_000}
NARROW |= {"num_attention_heads": 4, "head_dim": 64}
NARROW_LLAMA = WIDE_LLAMA | NARROW
NARROW_GEMMA_3 = WIDE_GEMMA_3 | NARROW | {"sliding_window": 64}
NARROW_QWEN_3_5 = WIDE_QWEN_3_5 | NARROW | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}

# For a rehearsal: see `shrunk`. Six layers include each kind that Gemma 3 and Qwen3.5 have.
TINY = TWO_LAYERS | {"num_hidden_layers": 6, "head_dim": 16, "vocab_size": 2048}
TINY |= {"sliding_window": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
TINY |= {"moe_intermediate_size": 32, "num_experts": 8}


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """A tiny model of the same family."""
    return {key: TINY.get(key, value) for key, value in config.items()}


def ending_after(mean_tokens: int, config: dict[str, Any]) -> dict[str, Any]:
    """A random model draws all tokens about equally, so the share that are ends sets the mean."""
    count = config["vocab_size"] // mean_tokens
    return config | {"eos_token_id": [END, *range(PAD + 1, PAD + count)]}


# --------------------------------------------------------------------------------------------------
# Writing them


def random_model(folder: Path, sizes: dict[str, Any], dtype: torch.dtype = torch.float32) -> int:
    """Write a Llama that reads bytes, and return its number of weights."""
    config: dict[str, Any] = {"model_type": "llama", "vocab_size": 2048}
    config |= {"max_position_embeddings": 32768} | sizes
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in Decoder(config).named_parameters()}
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        weights[name] = (torch.ones(shape) if is_norm else 0.02 * torch.randn(shape)).to(dtype)
    tensor_files.write_tensors(folder / "model.safetensors", weights)
    write_byte_tokenizer(folder, config["vocab_size"])
    config |= {"eos_token_id": END, "architectures": ["LlamaForCausalLM"]}
    disk.write_json(folder / "config.json", config)
    return sum(shape.numel() for shape in shapes.values())


def random_checkpoint(
    folder: Path,
    config: dict[str, Any],  # with any `model_type` that transformers has a causal model for
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",  # where the weights are drawn. Billions take a CPU about a minute
) -> int:
    """Write a model that reads bytes, as transformers starts it. Returns its number of weights."""
    import transformers

    defaults = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": PAD}
    defaults |= {"max_position_embeddings": 32768}
    settings = transformers.AutoConfig.for_model(**defaults | config)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    write_byte_tokenizer(folder, settings.get_text_config().vocab_size)
    return sum(weight.numel() for weight in model.parameters())


def random_checkpoint_apart(folder: Path, config: dict[str, Any]) -> int:
    """The same, in the dtype that the benchmarks train in, from a process that then ends.

    A child's peak memory starts from its parent's, and a process never gives all of a GPU back.
    """
    where = (torch.bfloat16, "cuda") if torch.cuda.is_available() else (torch.float32, "cpu")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(random_checkpoint, folder, config, *where).result()


def write_byte_tokenizer(folder: Path, size: int) -> None:
    """Ids 0 to 255 are bytes, and all the others are made-up words. One of them is the end."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {f"word{i}": i for i in range(256, size)}
    exactly = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": END, "content": f"word{END}", "special": True} | exactly],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    disk.write_json(folder / "tokenizer.json", tokenizer)
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": f"word{END}"}
    disk.write_json(folder / "tokenizer_config.json", about | {"pad_token": f"word{PAD}"})
