"""Training the text of a checkpoint that also reads images or sound. Skip on a first reading.

Such a checkpoint is a language model with "towers" in front, which turn pictures into embeddings.
We load it whole, under its own class, so that adapters and exports have the names that its users
expect. Text never passes through a tower, so the towers stay frozen.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from models.prefix import LM
from models.wrapper import Wrapper


def freeze_towers(model: LM) -> None:
    if isinstance(model, Wrapper):
        for tower in model.towers:
            model.hf.get_submodule(tower).requires_grad_(False)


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


def follow_stored_run(model: Wrapper, checkpoints: Sequence[Path]) -> None:
    """Give the model the names and trainable weights of the run that it is about to resume.

    Version 0.1 loaded some of these models without their towers, and so under other names. In the
    rest it trained the towers too, to no effect, and the optimizer's state is stored by position.
    """
    stored = []
    for path in checkpoints if model.towers else []:
        with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
            stored = [key.removeprefix("model/") for key in file.keys() if key.startswith("model/")]
    if not stored:
        return
    model.stored_name = renamer(stored)
    prefixes = tuple(f"hf.{tower}." for tower in model.towers)
    if any(name.startswith(prefixes) for name in stored):
        model.towers = []
