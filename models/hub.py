"""Checkpoint folders in Hugging Face's layout: finding one, on disk or on the hub.

A checkpoint is a folder with config.json (the architecture), one or more .safetensors files (the
weights) and the tokenizer's files.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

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
QUANTIZE_KEYS = ["quantize", "quantize_experts"]  # and in an adapter, these
SMALL_FILES = ("config.json", "adapter_config.json", PROMPT_FILE, *TOKENIZER_FILES)
# tokenizer.json says all that these do, so transformers may have left them out of the cache.
SPARE_FILES = "vocab.json merges.txt tokenizer.model spiece.model vocab.txt tekken.json".split()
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
    """Fetch the files that match into the hub's cache, unless they are there already.

    A file that is missing from the result is one that the model lacks, never one that failed.
    """
    hub = require("huggingface_hub", "hf", f"{key}: there is no folder {name}, and fetching it")
    errors = require("huggingface_hub.errors", "hf")
    repo, _, revision = name.partition("@")
    needed = [pattern for pattern in patterns if pattern not in SPARE_FILES]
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
        if not hub.is_offline_mode() and not is_listed(hub, repo, folder.name):
            # The hub gave no list of the files, and so we got whatever the cache had. Ask for each.
            for file in [file for file in needed if "*" not in file]:
                if hub.try_to_load_from_cache(repo, file, revision=folder.name) is None:
                    with contextlib.suppress(errors.RemoteEntryNotFoundError):
                        hub.hf_hub_download(repo, file, revision=folder.name)
        if "model*.safetensors" in patterns and not any(folder.glob("*.safetensors")):
            hub.repo_info(repo)  # offline, this raises: the cache is then to blame, not the model
        return folder
    except Exception as error:
        advice = ""
        if isinstance(error.__cause__ or error, errors.HfHubHTTPError):
            advice = ". If it is gated or private, log in with `hf auth login`, or set HF_TOKEN"
        elif is_listed(hub, repo, revision):
            # The hub is out of reach. By its list, has the cache all but the spare files?
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                options = {"allow_patterns": needed, "local_files_only": True}
                return Path(hub.snapshot_download(repo, revision=revision or None, **options))
        elif not hub.is_offline_mode():
            advice = ". If you know that the cache has all of it, set HF_HUB_OFFLINE=1"
        raise UserError(
            f"{key}: there is no folder {name}, and the hub did not supply it: "
            f"{first_line(error)}{advice}"
        ) from error


def is_listed(hub: Any, repo: str, revision: str) -> bool:
    """Does the cache hold the hub's list of the files of this revision?"""
    try:
        hub.get_cached_repo_tree(repo, revision=revision or None)
    except (hub.errors.CachedRepoTreeNotFoundError, hub.errors.HFValidationError):
        return False
    return True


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


def base_and_adapter(
    model: str,
    adapter: str = "",
    pin: Callable[[str], str] = str,  # may hold a base's name to one commit
) -> tuple[str, str]:
    """`model` may itself be an adapter, which then names its base."""
    folder = find(model)
    if (folder / "config.json").exists() or not (folder / "adapter_config.json").exists():
        return model, adapter
    if adapter:
        raise UserError(f"model: {model} is an adapter already, so leave `adapter` empty")

    base = base_named(folder, read_json(folder / "adapter_config.json"))
    try:
        base = pin(base)
        find(base or "(none)")
    except UserError as error:
        raise UserError(
            f"{error}. The adapter {folder} names that as its base. "
            f"Say where the base is: model=BASE adapter={folder}"
        ) from None
    return base, model


def base_named(adapter: Path, settings: dict[str, Any]) -> str:
    """The base that an adapter's settings name."""
    base = settings.get("base_model_name_or_path") or ""
    if base.startswith(".."):
        return str((adapter / base).resolve())
    if settings.get("revision") and not Path(base).is_dir():
        return at_revision(base, settings["revision"])
    return base


def prompt_keys(name: str) -> dict[str, Any]:
    """If `name` is a result of ours, the keys that it carries."""
    return read_json(find(name) / PROMPT_FILE, optional=True)


@contextlib.contextmanager
def named_by(key: str) -> Iterator[None]:
    """For a second model in a run, such as a teacher. Errors inside this name its key."""
    try:
        yield
    except UserError as error:
        message = str(error).removeprefix("model: ").replace("model=NEW_PATH", f"{key}=NEW_PATH")
        raise UserError(f"{key}: {message}") from None
