"""Checkpoint folders in Hugging Face's layout: finding one, and holding a run to its weights.

A checkpoint is a folder with config.json (the architecture), one or more .safetensors files (the
weights) and the tokenizer's files.

A run saves only what it trained, and it reloads its starting point to resume, evaluate or export.
If that had changed in between, the result would silently be another model. So run.json records a
fingerprint of the weights, and for a hub model its commit. The weights may move, but not change.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from .disk import digest, read_json
from .messages import UserError, first_line, require
from .ranks import rank

# Patterns for the files that are fetched from the hub. Nothing else is: no pickle, and no code.
TEMPLATE_FILES = "chat_template.jinja chat_template.json additional_chat_templates/*.jinja".split()
TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json
    merges.txt tokenizer.model spiece.model vocab.txt tekken.json char_tokenizer.json
    generation_config.json *processor_config.json
""".split()
TOKENIZER_FILES += TEMPLATE_FILES
PROMPT_FILE = "plainloop.json"  # in a result of ours: these keys, as it was trained with them
PROMPT_KEYS = "chat system_prompt prompt_template completion_template chat_template_kwargs".split()
SMALL_FILES = ("config.json", "adapter_config.json", PROMPT_FILE, *TOKENIZER_FILES)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")

# For every model that transformers loads for us. It runs no code that came with a checkpoint, and
# swaps in no kernels from the hub: those need the network, and some have no backward pass.
LOADING_RULES: dict[str, Any] = {"trust_remote_code": False, "use_kernels": False}

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")  # organisation/name@revision


def find(name: str, key: str = "model", also: Sequence[str] = ()) -> Path:
    """The folder for a path, or for a hub id, which may end in @branch, @tag or @commit.

    Only its small files are fetched, so that mistakes show before the wait. `also` has patterns for
    more, such as WEIGHT_FILES. `key` is the config key that errors name.
    """
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or not HUB_ID.fullmatch(name):
        raise UserError(f"{key}: there is no folder {name}")
    folder = download(name, key, SMALL_FILES)
    if not also:
        return folder
    # Ask for the same commit, even if the branch has moved since the small files were fetched.
    return download(at_revision(name, folder.name), key, (*SMALL_FILES, *also))


def at_revision(name: str, revision: str) -> str:
    return f"{name.partition('@')[0]}@{revision}"


def commit(name: str) -> str:
    """The commit that a hub id stands for, which names its folder in the cache. "" for a folder."""
    return "" if Path(name).is_dir() else find(name).name


@functools.cache
def download(name: str, key: str, patterns: tuple[str, ...]) -> Path:
    """Fetch the files that match into the hub's cache, unless they are there already."""
    hub = require("huggingface_hub", "hf", f"{key}: there is no folder {name}, and fetching it")
    errors = require("huggingface_hub.errors", "hf")
    repo, _, revision = name.partition("@")
    try:
        has_weights = hub.try_to_load_from_cache(repo, "model.safetensors", revision=revision)
        is_slow = patterns != SMALL_FILES and not has_weights and rank() == 0
        (hub.utils.enable_progress_bars if is_slow else hub.utils.disable_progress_bars)()
        # Take the commit that config.json comes from, as transformers does: a mirror's index can
        # name another commit than the one it serves. An adapter or a pipeline has no such file.
        with contextlib.suppress(errors.EntryNotFoundError):
            config_file = hub.hf_hub_download(repo, "config.json", revision=revision or None)
            revision = Path(config_file).parent.name
        folder = Path(
            hub.snapshot_download(repo, revision=revision or None, allow_patterns=patterns)
        )
        if "model*.safetensors" in patterns and not any(folder.glob("*.safetensors")):
            hub.repo_info(repo)  # offline, this raises: the cache is then to blame, not the model
        return folder
    except Exception as error:
        # Offline, the cache may lack a file that we can do without. Readers name those we cannot.
        for file in ("config.json", "adapter_config.json", "model_index.json"):
            cached = hub.try_to_load_from_cache(repo, file, revision=revision or None)
            if isinstance(cached, str):
                if patterns == SMALL_FILES or any(Path(cached).parent.rglob("*.safetensors")):
                    return Path(cached).parent
        advice = ""
        if isinstance(error.__cause__ or error, errors.HfHubHTTPError):
            advice = ". If it is gated or private, log in with `hf auth login`, or set HF_TOKEN"
        raise UserError(
            f"{key}: there is no folder {name}, and the hub did not supply it: "
            f"{first_line(error)}{advice}"
        ) from error


def weight_files(name: str, key: str = "model") -> list[Path]:
    """The safetensors file of a "model" or an "adapter", or the shards that an index lists."""
    folder = find(name, key, WEIGHT_FILES)
    names = {"adapter_model.safetensors" if key == "adapter" else "model.safetensors"}
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    # An earlier save may have left its index behind. As in transformers, the one file then wins.
    if key == "model" and "weight_map" in index and not (folder / "model.safetensors").exists():
        names = set(index["weight_map"].values())
    for file in names:
        if not (folder / file).is_file():
            raise UserError(
                f"{key}: {name} has no {file}. Pickled weights (.bin, .pt) are never loaded"
            )
    return [folder / file for file in sorted(names)]


def weights_fingerprint(files: Sequence[Path]) -> str:
    """A short name for the contents of these files, wherever they lie."""
    return hashlib.sha256(b"".join(digest([file]) for file in files)).hexdigest()[:16]


# --------------------------------------------------------------------------------------------------
# What a run of a language model starts from


def sources(cfg: Any) -> tuple[str, str]:
    """(base model, adapter), as the run in out_dir began from them.

    `model` may itself be an adapter, which then names the base.
    """
    adapter = pinned(cfg, cfg.adapter, "adapter")
    if cfg.is_tiny:
        kept = cfg.folder / cfg.kept_as  # a run keeps its warm start, so that it outlives the cache
        return (str(kept) if cfg.run_folder.has_run() and kept.is_dir() else cfg.model), adapter
    if not cfg.model:
        raise UserError("model must be transformer, lstm, a folder or a hub id")

    model = pinned(cfg, cfg.model, "model")
    folder = find(model)
    if (folder / "config.json").exists() or not (folder / "adapter_config.json").exists():
        return model, adapter
    if adapter:
        raise UserError(f"model: {cfg.model} is an adapter already, so leave `adapter` empty")
    return base_of(cfg, folder), model


def base_of(cfg: Any, adapter: Path) -> str:
    """The model that an adapter says it belongs on."""
    config = read_json(adapter / "adapter_config.json")
    base = config.get("base_model_name_or_path") or ""
    if base.startswith(".."):
        base = str((adapter / base).resolve())
    if config.get("revision") and not Path(base).is_dir():
        base = at_revision(base, config["revision"])
    try:
        base = pinned(cfg, base, "model")
        find(base or "(none)")
    except UserError as error:
        raise UserError(
            f"{error}. The adapter {adapter} names that as its base. "
            f"Say where the base is: model=BASE adapter={adapter}"
        ) from None
    return base


def prompt_keys(name: str) -> dict[str, Any]:
    """If `name` is a result of ours, the keys that shaped the prompts which it was trained on."""
    keys = read_json(find(name) / PROMPT_FILE, optional=True)
    run = Path(name).parent
    if not keys and Path(name).name in ("final", "export") and (run / "run.json").exists():
        with contextlib.suppress(OSError):  # a stored run may have them only in its config
            keys = yaml.safe_load((run / "config.yaml").read_bytes())
    return {key: keys[key] for key in PROMPT_KEYS if keys.get(key) not in (None, "", {}, "auto")}


def pinned(cfg: Any, name: str, key: str) -> str:
    """`name`, at the commit that it stood for when the run in out_dir began."""
    for base in cfg.run_folder.record().get("bases", {}).values():
        if isinstance(base, dict) and base["name"] == name and not Path(name).is_dir():
            if base["commit"]:
                return at_revision(name, base["commit"])
            raise UserError(
                f"{key}: there is no folder {name}. If it has moved, add {key}=NEW_PATH"
            )
    return name


def starting_weights(cfg: Any) -> dict[str, Any]:
    """run.json's "bases". A tiny model has no entry, since the run folder holds its weights."""
    base, adapter = sources(cfg)
    recorded = cfg.run_folder.record().get("bases", {})
    bases = {}
    for key, name in {"model": "" if cfg.is_tiny else base, "adapter": adapter}.items():
        saved = recorded.get(key)
        if isinstance(saved, dict) and name == at_revision(saved["name"], saved["commit"]):
            bases[key] = saved  # a commit cannot change, so its files need not be read again
        elif name:
            weights = weights_fingerprint(weight_files(name, key))
            bases[key] = {"name": name, "commit": commit(name), "weights": weights}
    return bases


def check_weights(cfg: Any) -> None:
    """Refuse to load other weights than the run began from, in any mode."""
    if changed := cfg.run_folder.changed_weights():
        raise UserError(f"{cfg.out_dir} holds a run with a different {', '.join(changed)}")

    # With model=RUN/final, that earlier run knows which base its adapter was trained on.
    earlier = read_json(Path(cfg.model).parent / "run.json", optional=True).get("bases", {})
    if "model" in earlier and Path(cfg.model, "adapter_config.json").exists():
        if earlier["model"]["weights"] != cfg.starting_weights()["model"]["weights"]:
            raise UserError(
                f"model: the base's weights have changed since {cfg.model} was trained on them. "
                f"Name the base that you mean: model=BASE adapter={cfg.model}"
            )
