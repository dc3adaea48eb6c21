"""plainloop.run: a script as a function call. Skip this file on a first reading."""

import copy
import importlib
from typing import Any

from plumbing import plugins, results
from plumbing.config import load_config
from plumbing.imports import PACKAGE, SCRIPTS
from plumbing.launch import run_main
from plumbing.messages import UserError


def run(script: str, config: str, keys: dict[str, Any]) -> dict[str, Any]:
    results.remember({})
    try:
        module = load_script(script)
        named = {key: with_names(key, value) for key, value in keys.items()}
        run_main(module.main, load_config(module.Config, [config], named))
    finally:
        plugins.forget()
    return copy.deepcopy(results.latest)


def load_script(script: str) -> Any:
    """One of ours by name, or the path of an edited copy."""
    if script in SCRIPTS:
        return importlib.import_module(PACKAGE + script)
    if script.endswith(".py"):
        return plugins.load_file(script, "script")
    raise UserError(f"script must be a .py file or one of {', '.join(SCRIPTS)}, not {script}")


def with_names(key: str, value: Any) -> Any:
    """A config holds names, so each function or class is given one."""
    if key != "rewards" or value is None:
        return name_for(value)
    if not isinstance(value, dict):
        value = dict.fromkeys(value if isinstance(value, list | tuple) else [value], 1.0)
    return {name_for(reward): weight for reward, weight in value.items()}


def name_for(value: Any) -> Any:
    if not callable(value):
        return value
    own_name = getattr(value, "__name__", type(value).__name__).strip("<>")
    name = f"{plugins.FROM_PYTHON}:{own_name}"
    if name in plugins.given:  # two lambdas, say
        name += f"_{len(plugins.given)}"
    plugins.given[name] = value
    return name
