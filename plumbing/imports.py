"""Importing a folder whose top-level names clash with others. Skip this file on a first reading.

The scripts say `import common` and `from models import lora`. Many projects have a `common` and a
`models` of their own, and Python keeps one module for each name. So one of the two folders is
imported inside a package, and its import statements are redirected there:

    installed, from Python      our `import common`  ->  plainloop.common
    a user's reward or task     its `import common`  ->  plumbing.imports.in_<its folder>.common

A module looks up `__import__` in its own `__builtins__`, which is how it is done. The folder is
spelled out in the second name so that a spawned process can import the same module again.
"""

import builtins
import os
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = __name__.removesuffix("plumbing.imports")  # "" in a clone, or "plainloop."
OURS = {"common", "models", "plumbing", "tasks"}
SCRIPTS = sorted({path.stem for path in ROOT.glob("[a-z]*.py")} - OURS)
PRIVATE = f"{__name__}.in_"

__path__: list[str] = []  # this lets the private packages stand under this module's name
user_folders: list[Path] = []  # those that have been added to sys.path


def private_package(folder: Path) -> str:
    return PRIVATE + os.fsencode(folder).hex()


def folder_of(private_name: str) -> Path:
    spelled = private_name.removeprefix(PRIVATE).partition(".")[0]
    return Path(os.fsdecode(bytes.fromhex(spelled)))


def holds(folder: Path, module: str) -> bool:
    """Is there Python code of this dotted name? A folder of weights named models/ is none."""
    path = folder.joinpath(*module.split("."))
    return Path(f"{path}.py").is_file() or (path.is_dir() and any(path.glob("*.py")))


def is_installed(top_name: str) -> bool:
    elsewhere = [entry for entry in sys.path if Path(entry).absolute() not in user_folders]
    spec = PathFinder.find_spec(top_name, elsewhere)
    return top_name in sys.stdlib_module_names or bool(spec and spec.origin)


def our_prefix(module: str) -> str:
    return PACKAGE if module.partition(".")[0] in (*OURS, *SCRIPTS) else ""


def users_prefix(module: str) -> str:
    """For a user's file, when we are a package: its project's own `models` comes before ours."""
    prefix = our_prefix(module)
    folders = [Path(entry).absolute() for entry in sys.path] if prefix else []
    return "" if any(holds(folder, module) for folder in folders if folder != ROOT) else prefix


def private_prefix(folder: Path, module: str) -> str:
    """The folder's own code comes before ours, but not before `math` or an installed package."""
    top_name = module.partition(".")[0]
    if holds(folder, module) and (top_name in OURS or not is_installed(top_name)):
        return private_package(folder) + "."
    return our_prefix(module)


class Redirected(SourceFileLoader):
    """Runs a file in which `import name` means `import prefix_of(name) + name`."""

    def __init__(self, name: str, path: str, prefix_of: Callable[[str], str]) -> None:
        super().__init__(name, path)
        self.prefix_of = prefix_of

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.redirect}
        super().exec_module(module)

    def redirect(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        prefix = self.prefix_of(name) if level == 0 else ""
        module = __import__(prefix + name, globals, locals, fromlist, level)
        if prefix and not fromlist:  # `import a.b` binds the name a
            return sys.modules[prefix + name.partition(".")[0]]
        return module


def loader_for(name: str, path: str) -> Redirected:
    if name.startswith(PRIVATE):
        return Redirected(name, path, lambda module: private_prefix(folder_of(name), module))
    return Redirected(name, path, our_prefix if name.startswith(PACKAGE) else users_prefix)


class Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith(PRIVATE) and "." not in name.removeprefix(PRIVATE):
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(folder_of(name))]
            return package
        if not name.startswith(PACKAGE or PRIVATE):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = loader_for(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, Finder())
