"""Checkpoints with random weights and no download, for checks of size and speed."""

from pathlib import Path
from typing import Any

import torch

from plainloop.models.decoder import Decoder
from plainloop.plumbing import storage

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
    storage.write_tensors(folder / "model.safetensors", weights)

    # Ids 0 to 255 are bytes, and all the others are made-up words. One of them is the end.
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {f"word{i}": i for i in range(256, config["vocab_size"])}
    exactly = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "word256", "special": True} | exactly],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    storage.write_json(folder / "tokenizer.json", tokenizer)
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "word256"}
    storage.write_json(folder / "tokenizer_config.json", about | {"pad_token": "word257"})
    config |= {"eos_token_id": 256, "architectures": ["LlamaForCausalLM"]}
    storage.write_json(folder / "config.json", config)
    return sum(shape.numel() for shape in shapes.values())
