"""A chat template other than the checkpoint's own: reading one, and putting it in a folder."""

import functools
from pathlib import Path

from . import disk, hub
from .chat_template import MARK, MARKED_CHAT
from .disk import read_json
from .messages import UserError, told_as
from .tokenizer import HFTokenizer, Tokenizer

KEY = "chat_template"


def read_template(name: str) -> str:
    """The source of a .jinja file, or of the template of a model: a folder or a hub id."""
    if Path(name).is_file():
        source = read_source(Path(name))
    elif name.endswith(".jinja"):
        raise UserError(f"{KEY}: there is no file {name}")
    else:
        source = as_one(templates_in(hub.find(name, KEY)))
    if not source.strip():
        raise UserError(f"{KEY}: {name} has no chat template")
    return source


def read_source(path: Path) -> str:
    with told_as(f"{KEY}: cannot read {path} as UTF-8"):
        return path.read_text("utf-8-sig")


def templates_in(folder: Path) -> dict[str, str]:
    """By name. As in transformers, .jinja files win over a template inside a JSON file."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_source(path) for name, path in files.items()}
    read = functools.partial(read_json, optional=True)
    stated = read(folder / "tokenizer_config.json").get(KEY)
    stated = stated or read(folder / "chat_template.json").get(KEY) or ""
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return {"default": stated}


def as_one(templates: dict[str, str]) -> str:
    """Some models have a second template, for chats with tools."""
    if not templates.keys() >= {"default", "tool_use"}:
        return templates.get("default", "")
    # jinja leaves out a file's last line break, and the one that follows a tag.
    with_tools, without = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + without + "{% endif %}"


def write_template(folder: Path, source: str) -> None:
    """Make it the only template among the tokenizer's files in `folder`."""
    for pattern in hub.TEMPLATE_FILES:
        for path in folder.glob(pattern):
            path.unlink()
    for path in folder.glob("*_config.json"):
        settings = read_json(path)
        if settings.pop(KEY, None):
            disk.write_json(path, settings)
    disk.write_text(folder / "chat_template.jinja", source)


def check_template(tokenizer: Tokenizer) -> None:
    """A template that did not come with the model may not suit it."""
    if not isinstance(tokenizer, HFTokenizer):
        raise UserError(f"{KEY} needs a real model: the tiny ones read only plain text")
    try:
        _, *after_each = tokenizer.render(MARKED_CHAT, False, {}).split(MARK)
    except ValueError as error:
        raise UserError(f"{KEY}: {error}") from None
    if len(after_each) != len(MARKED_CHAT):
        raise UserError(f"{KEY}: it must write the content of each message once")
    closing = after_each[-1].strip()
    if closing and not tokenizer.markup_in(closing):
        raise UserError(
            f"{KEY}: it ends a reply with {closing[:60]!r}, which is no token of the model's, so "
            "sampling could not stop there. End it with {{ eos_token }}, or take another template"
        )
