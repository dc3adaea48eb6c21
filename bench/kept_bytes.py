"""Does the default forward pass keep the bytes that were planned for it? python -m bench.kept_bytes

The models have published sizes, LoRA and bfloat16. Their tensors are PyTorch's fake ones, which
have shapes but no values, so this needs no GPU and no download. It writes a table of docs/speed.md.
"""

from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.initialization import no_init_weights

from bench.measure import ROOT, fill_in, table
from plainloop.models import flat_layers, lora, sizes
from plainloop.models.decoder import LM, Decoder
from plainloop.models.transformers_lm import TransformersLM

GPU_BYTES = 80 << 30
QWEN3: dict[str, Any] = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128}
QWEN35: dict[str, Any] = {"vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256}
QWEN35 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
MODELS = {
    "Qwen3-8B": QWEN3
    | {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
    | {"hidden_size": 4096, "intermediate_size": 12288},
    "Qwen3.5-4B": QWEN35
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 32, "num_key_value_heads": 4}
    | {"hidden_size": 2560, "intermediate_size": 9216},
    "Qwen3-30B-A3B": QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "Qwen3.5-35B-A3B": QWEN35
    | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"hidden_size": 2048, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"num_experts": 256, "num_experts_per_tok": 8},
}
# Each row is a prompt and a reply, of 640 tokens in all.
OWN_PROMPTS = {i: [[i] * 128, [0] * 512] for i in range(64)}
GROUPS_OF_8 = {i: [[i // 8] * 384, [0] * 256] for i in range(128)}


def fake_model(config: dict[str, Any]) -> LM:
    model: LM
    if config["model_type"] == "qwen3":
        torch.set_default_dtype(torch.bfloat16)
        model = Decoder(config)
        torch.set_default_dtype(torch.float32)
        model.compute_dtype = torch.bfloat16
    else:
        settings = transformers.AutoConfig.for_model(**config)
        with no_init_weights():
            hf = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
        model = TransformersLM(hf, config, torch.bfloat16)
        flat_layers.install(hf)  # the probe would, but it needs values
        model.is_flat = True
    lora.add_lora(model, rank=16, alpha=32)
    return model


def kept_by_a_pass(model: LM, rows: dict[int, list[list[int]]]) -> float:
    """All that autograd saves, but the weights themselves."""
    batch = next(sizes.micro_batches(model, rows))  # they are all alike
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.read([rows[i][0] for i in batch], [rows[i][1] for i in batch])
    weights = {StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()}
    kept = sum(size for storage, size in saved.items() if storage not in weights)
    if model.recomputes:  # then the backward pass also holds one block whole
        tokens = model.sizes.now.tokens
        kept += tokens * sizes.cost_of(model).token // model.config["num_hidden_layers"]
    return kept


def main() -> None:
    lines = []
    for name, config in MODELS.items():
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = fake_model(config)
            spare = GPU_BYTES - sum(weight.nbytes for weight in model.parameters())
            on_the_gpu = mock.Mock(return_value=spare)
            planned = sizes.PASS_SHARE * spare
            with mock.patch.multiple(sizes, spare_memory=on_the_gpu, usable_memory=on_the_gpu):
                tokens = sizes.tokens_in_a_pass(model)
                kept = [kept_by_a_pass(model, rows) for rows in (OWN_PROMPTS, GROUPS_OF_8)]
        shares = [f"{size / planned:.2f}" for size in kept]
        lines.append(
            [name, f"{spare / 2**30:.0f}", f"{planned / 2**30:.0f}", f"{tokens:,}", *shares]
        )
    header = ["Model", "Spare, GiB", "Planned, GiB", "Tokens in a pass"]
    text = table([*header, "Kept over planned", "In groups of 8"], lines)
    fill_in(ROOT / "docs/speed.md", {"kept": text})
    print(text)


if __name__ == "__main__":
    main()
