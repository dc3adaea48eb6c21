"""Any other language model that transformers knows.

We call the model's body and its output layer apart, so that logits are made only where they are
needed. A model with ordinary attention takes our flat rows, through transformers' hook for
attention functions. The others take the plain path of padded.py.

There are hundreds of architectures, and each may do something that we know nothing of. So as one
loads, `probe` runs a few tokens both our way and its own. That chooses the path, or refuses it.

A checkpoint that also reads images or sound has "towers" in front of its language model. We load
it whole, under its own class, so that adapters and exports have the names that its users expect.
Text never passes through a tower, so the towers stay frozen.

Shapes: B rows, T tokens, N tokens in a flat list, D hidden width, H heads, E head width.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plainloop.models.decoder import LM, Attend
from plainloop.models.padded import OwnCache, Padded
from plainloop.models.rows import Ids
from plainloop.models.sampler import KVCache
from plainloop.plumbing.messages import UserError, first_line, require, say, told_as

SIZES = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim".split()


class TransformersLM(Padded):
    def __init__(self, hf: Any, config: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.hf = hf
        self.settings = self.hf.config.get_text_config()  # with the class's defaults and aliases
        self.config = {key: getattr(self.settings, key, None) for key in SIZES}
        self.config["num_attention_heads"] = self.config["num_attention_heads"] or 1
        self.vocab_size = len(self.hf.get_output_embeddings().weight)
        self.compute_dtype = dtype
        self.limit = longrope_limit(config)
        self.eval()  # dropout stays off: the policy that is scored must be the policy that sampled

        # The body is the network from token ids to hidden states. All else but the head is a tower.
        has_towers = "text_config" in config
        body = self.hf.get_decoder().base_model if has_towers else self.hf.base_model
        self.body_name = next(name for name, part in self.hf.named_modules() if part is body)
        text_path = [body, self.hf.get_output_embeddings()]
        self.towers = parts_beside(self.hf, text_path) if has_towers else []
        self.stored_name: Callable[[str], str] = str  # see `follow_stored_run`

        # This argument was renamed within transformers 5.
        accepted = inspect.signature(body.forward).parameters
        self.cache_key = "cache" if "cache" in accepted else "past_key_values"
        probe(self)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Each parameter under the name that it has in the run's checkpoints."""
        for name, param in super().named_parameters(*args, **kwargs):
            yield self.stored_name(name), param

    def setting(self, key: str) -> Any:
        return getattr(self.settings, key, None)

    def autocast(self) -> torch.autocast:
        is_bfloat16 = self.compute_dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bfloat16)

    def read(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        return (LM if self.is_flat else Padded).read(self, prompts, replies)

    def forward(self, ids: Tensor, positions: Tensor, attend: Attend, wanted: Tensor) -> Tensor:
        hidden = self.run_body(ids[None], positions[None], attend=attend).last_hidden_state[0]
        return hidden.index_select(0, wanted)

    def read_whole(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
        return self.run_body(ids, positions).last_hidden_state

    def read_on(self, ids: Tensor, mask: Tensor, state: Any) -> tuple[Tensor, Any]:
        # Padding takes up no position, or a short prompt would seem to begin in mid-text.
        all_positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        positions = all_positions[:, -ids.size(1) :]
        inputs = {"attention_mask": mask.long(), self.cache_key: state}
        output = self.run_body(ids, positions, use_cache=True, **inputs)
        return output.last_hidden_state[:, -1], output[self.cache_key]

    def select(self, state: Any, rows: Tensor) -> Any:
        state.reorder_cache(rows)
        return state

    def run_body(self, ids: Tensor, positions: Tensor, use_cache: bool = False, **more: Any) -> Any:
        if self.limit and positions.max() >= self.limit:
            raise UserError(
                f"model: a row has more than {self.limit} tokens, where LongRoPE changes the "
                "encoding of every position. Shorten the rows, or see docs/models.md"
            )
        body = self.hf.get_submodule(self.body_name)
        with self.autocast(), recomputing_blocks(body, self.checkpointing):
            return body(input_ids=ids, position_ids=positions, use_cache=use_cache, **more)

    def head(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            logits = self.hf.get_output_embeddings()(hidden)

        # What some architectures do to their logits afterwards.
        if cap := self.setting("final_logit_softcapping"):  # Gemma
            logits = cap * torch.tanh(logits / cap)
        multiplier = self.setting("logit_scale") or 1  # Cohere
        divisor = self.setting("logits_scaling") or 1  # Granite
        if multiplier != divisor:
            logits = logits * (multiplier / divisor)
        return logits

    def follow_stored_run(self, checkpoints: Iterable[Path]) -> None:
        """Take the names and trainable weights of the run that is about to be resumed.

        A stored run may have these weights under the names of the class without towers. Or it may
        have trained the towers too, to no effect, and the optimizer's state is stored by position.
        """
        stored = []
        for path in checkpoints if self.towers else []:
            with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
                stored = [key[len("model/") :] for key in file.keys() if key.startswith("model/")]
        self.stored_name = renamer(stored)
        prefixes = tuple(f"hf.{tower}." for tower in self.towers)
        if any(name.startswith(prefixes) for name in stored):
            self.towers = []


@contextlib.contextmanager
def recomputing_blocks(body: nn.Module, wanted: bool) -> Iterator[None]:
    """Activation checkpointing. transformers' own needs training mode, and so dropout."""
    blocks: Any = []
    if wanted and torch.is_grad_enabled():
        blocks = next(part for part in body.modules() if isinstance(part, nn.ModuleList))
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward  # the class's own method shows again


def flat_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """What a layer calls in place of its own attention: (1, H, N, E) each -> (1, N, H, E)."""
    harmless = ("scaling", "dropout", "position_ids", "use_cache", "cache_position")
    for name, value in (options | {"mask": mask}).items():
        if name not in harmless and value is not None and value is not False:
            raise NotImplementedError(f"attention with {name}")
    if options.get("scaling"):  # `attend` divides the scores by sqrt(E)
        q = q * (options["scaling"] * q.size(-1) ** 0.5)
    q, k, v = [x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v)]
    return attend(module.layer_idx, q, k, v)[None], None


# --------------------------------------------------------------------------------------------------
# The probe

# Prompts of two lengths, so that one is padded, and one of them twice, so that it is shared.
PROMPTS: list[Ids] = [[1, 2, 3], [4, 5], [1, 2, 3]]
REPLIES = [[6, 7, 8], [8, 9, 5], [7, 6, 4]]
LOUD = 100.0  # a cap on the logits is 30 or 50, and shows only in logits that are larger


@torch.no_grad()
def probe(model: TransformersLM) -> None:
    """Put the model on flat rows if that gives its own logits. Refuse it if no path does."""
    refusal = f"model: {model.hf.config.model_type} is unsupported"

    def reply_logits(prompt: Ids, reply: Ids) -> Tensor:
        return own_logits(model, [*prompt, *reply[:-1]])[-len(reply) :]

    try:
        if not head_agrees(model):
            raise UserError(f"{refusal}: it does something to its logits that we do not")
        expected = torch.stack(list(map(reply_logits, PROMPTS, REPLIES)))
        if has_ordinary_attention(model) and takes_flat_rows(model, expected):
            return
        if not path_agrees(model, expected):
            raise UserError(f"{refusal}: its logits change when rows are batched or cached")
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(f"{refusal}: {first_line(error)}") from error


def has_ordinary_attention(model: TransformersLM) -> bool:
    """By its config. A few tokens would not show a window of 4,096, or a cap that is seldom met."""
    special = ("sliding_window", "attention_chunk_size", "attn_logit_softcapping")
    kinds = set(model.setting("layer_types") or ["full_attention"])
    has_state = getattr(model.hf, "_is_stateful", False)
    is_ordinary = kinds == {"full_attention"} and not any(map(model.setting, special))
    return is_ordinary and not has_state and model.hf.is_backend_compatible()


def takes_flat_rows(model: TransformersLM, expected: Tensor) -> bool:
    require("transformers", "hf").AttentionInterface.register("flat", flat_attention)
    own_attention = model.hf.config._attn_implementation
    model.hf.set_attn_implementation("flat")
    model.is_flat = True
    with contextlib.suppress(Exception):  # whatever the reason, the plain path is left
        if path_agrees(model, expected):
            return True
    model.hf.set_attn_implementation(own_attention)
    model.is_flat = False
    return False


def head_agrees(model: TransformersLM) -> bool:
    """Both ways run the very same operations here, so even in bfloat16 the check can be tight."""

    def agrees() -> bool:
        hidden = model.read_whole(torch.tensor(PROMPTS[:1], device=model.device))[0]
        return close(model.head(hidden), own_logits(model, PROMPTS[0]), 0.02)

    def louder(layer: Any, inputs: Any, logits: Tensor) -> Tensor:
        return logits * (LOUD / logits.abs().max())

    with model.hf.get_output_embeddings().register_forward_hook(louder):
        agrees_when_loud = agrees()
    return agrees_when_loud and agrees()


def path_agrees(model: TransformersLM, expected: Tensor) -> bool:
    """Read the rows as the loss does, and then a token at a time as the sampler does."""
    at_once = model.read(PROMPTS, REPLIES).unflatten(0, (len(PROMPTS), -1))
    cache = (KVCache if model.is_flat else OwnCache)(model, PROMPTS, len(REPLIES[0]))
    steps = [cache.prefill()]
    for tokens in torch.tensor(REPLIES, device=model.device).T[:-1]:
        steps.append(cache.feed(tokens))
    tolerance = 1e-3 if model.compute_dtype == torch.float32 else 0.1
    ours = (at_once, torch.stack(steps, dim=1))
    return all(close(model.head(hidden), expected, tolerance) for hidden in ours)


def own_logits(model: TransformersLM, ids: Ids) -> Tensor:
    with model.autocast():
        row = torch.tensor([ids], device=model.device)
        return model.hf(input_ids=row, use_cache=False).logits[0]


def close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    gap = (ours.float() - theirs.float()).abs().max()
    return bool(gap <= tolerance * theirs.float().abs().max())


# --------------------------------------------------------------------------------------------------
# Loading


def renamer(names: Sequence[str]) -> Callable[[str], str]:
    """A function that finds which of `names` is meant by a name from another class of one model.

    One layer is model.layers.0 in a class for text alone, model.language_model.layers.0 in the
    class with towers, and language_model.model.layers.0 in older files.
    """

    def bare(name: str) -> str:
        return ".".join(part for part in name.split(".") if not part.endswith("model"))

    known = set(names)
    by_bare_name = {bare(name): name for name in names}
    return lambda name: name if name in known else by_bare_name.get(bare(name), name)


def from_pretrained(
    folder: Path, config: dict[str, Any], dtype: torch.dtype, device: torch.device, nf4: bool
) -> Any:
    """The checkpoint under the class that it names, with no code of its own and no pickle."""
    transformers = require("transformers", "hf")
    transformers.logging.disable_progress_bar()
    options = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False}
    if is_mxfp4(config):
        say(f"{folder} is stored in MXFP4, which cannot be trained, so it is being dequantised")
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    elif nf4 and not is_4bit(config):
        # Each linear layer but the head is quantised as it is read, so the whole never exists in 16
        # bits. NF4 has 16 levels, spaced to suit normal weights, and a scale for every 64 of them.
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    if nf4:
        options["device_map"] = {"": device}
    with told_as(f"model: transformers cannot load {folder}"):
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto_class = transformers.AutoModelForCausalLM
        with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if "text_config" in config and type(settings) in with_images:
            auto_class = transformers.AutoModelForImageTextToText
        model, found = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    if found["missing_keys"]:
        raise UserError(f"model: {folder} lacks the weight {min(found['missing_keys'])}")
    for layer in model.modules() if nf4 else ():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = dtype  # a stored checkpoint names its own
            layer.support_avx512bf16_for_cpu = False  # that would repack W, with no way back
    return model.to(device)


def parts_beside(module: nn.Module, wanted: list[nn.Module]) -> list[str]:
    """The names of the largest submodules that hold none of `wanted`."""
    names = []
    for name, child in module.named_children():
        if child in wanted:
            continue
        if any(part in wanted for part in child.modules()):
            names += [f"{name}.{inner}" for inner in parts_beside(child, wanted)]
        else:
            names.append(name)
    return names


def is_mxfp4(config: dict[str, Any]) -> bool:
    """The 4-bit format that gpt-oss is published in. bfloat16 holds its values exactly."""
    return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def is_4bit(config: dict[str, Any]) -> bool:
    """Is it stored in bitsandbytes' 4 bits?"""
    return bool((config.get("quantization_config") or {}).get("load_in_4bit"))


def longrope_limit(config: dict[str, Any]) -> int:
    """The length beyond which LongRoPE (Phi) changes its frequencies, or 0 if there is none.

    It changes them for all earlier tokens and for all rows of the batch. A token's probability then
    depends on what comes after it, so the loss could not score what the sampler drew.
    """
    config = config | (config.get("text_config") or {})
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("short_factor") == rope.get("long_factor"):
        return 0
    key = "original_max_position_embeddings"
    return config.get(key) or rope.get(key) or 0
