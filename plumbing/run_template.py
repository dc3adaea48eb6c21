"""What the key `chat_template` means for a run.

run.json holds the template's source as the key's value. So a run is tied to the contents, and goes
on, evaluates and exports when the file has gone or the hub's model has changed.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from plainloop.models.messages import UserError
from plainloop.models.template_files import KEY, read_template
from plainloop.plumbing.results import config_of

if TYPE_CHECKING:
    from plainloop.plumbing.folder import RunFolder


def source_of(name: str, folder: "RunFolder") -> str:
    """The template that `name` stands for. "" if no template is named."""
    if not name:
        return ""
    recorded = folder.record().get("keys", {}).get(KEY)
    must_be_unchanged = folder.cfg.mode == "train" and os.path.exists(name)
    if recorded and not must_be_unchanged and is_the_runs(name, folder):
        return recorded
    return read_template(name)


def is_the_runs(name: str, folder: "RunFolder") -> bool:
    """Is it the name that the run was trained with?"""
    trained = config_of(folder.path).get(KEY) or ""
    was_a_path = os.path.isabs(trained) or trained.endswith(".jinja")
    if was_a_path and not os.path.exists(name):  # only a path that exists is made absolute
        return Path(trained).name == Path(name).name
    return trained == name


def as_key(name: str, folder: "RunFolder") -> str:
    """For comparing runs. A name that stands for no template matches none."""
    try:
        return source_of(name, folder)
    except UserError:
        return name
