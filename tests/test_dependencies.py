"""Every package that the source loads, in whatever way, is one that pyproject.toml declares."""

import ast
import re
import sys

import pytest
from helpers import ROOT

SIX = {"torch", "numpy", "tqdm", "pyyaml", "soundfile", "safetensors"}
PIP_NAMES = {"yaml": "pyyaml", "math_verify": "math-verify"}
COMES_WITH = {"huggingface_hub": {"transformers", "datasets"}}  # which both depend on it
SOURCES = [
    *ROOT.glob("*.py"),
    *(p for name in ("inputs", "models", "plumbing", "tasks") for p in (ROOT / name).rglob("*.py")),
]
EXCUSED = {
    "models/messages.py": {"<module>"},  # `require` itself
    "plumbing/plugins.py": {"<source>"},  # the user's module
    "models/audio/pipelines.py": {"<type(pipe).__module__>"},  # one that is loaded already
    "common.py": {"models"},  # our own, where it has been pasted
}


def extras():
    """What users can install, which `dev` is not. Python 3.10 has no tomllib."""
    text = (ROOT / "pyproject.toml").read_text()
    section = text.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    lists = re.findall(r"^(\w+) = (\[.*\])$", section, re.M)
    return {name: set(re.findall(r'"([\w-]+)', items)) for name, items in lists if name != "dev"}


def names_in(argument, tree):
    """The strings that an argument can be: a literal, or a loop's literals. Else <its code>."""
    if isinstance(argument, ast.Constant):
        return [argument.value]
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and ast.unparse(node.target) == ast.unparse(argument):
            return list(ast.literal_eval(node.iter))
    return [f"<{ast.unparse(argument)}>"]


def loads(source):
    """(module, the extras that may bring it), for each import, `require` and `import_module`."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module, []
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func).rpartition(".")[2]
            if function == "require":  # its error tells the user to install this very extra
                yield from ((name, [node.args[1].value]) for name in names_in(node.args[0], tree))
            elif function in ("import_module", "__import__"):
                yield from ((name, list(extras())) for name in names_in(node.args[0], tree))


def undeclared(source):
    found = []
    for module, allowed in loads(source):
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top in ("plainloop", "models"):
            continue
        declared = SIX.union(*(extras().get(extra, ()) for extra in allowed))
        if not declared & {PIP_NAMES.get(top, top), *COMES_WITH.get(top, ())}:
            found.append(module)
    return found


def test_the_requirements_are_the_six_packages():
    assert set(re.findall(r"^[\w-]+", (ROOT / "requirements.txt").read_text(), re.M)) == SIX


def test_every_package_is_one_of_the_six_or_in_the_extra_that_is_named():
    found = []
    for path in SOURCES:
        name = path.relative_to(ROOT).as_posix()
        modules = set(undeclared(path.read_text())) - EXCUSED.get(name, set())
        found += [(name, module) for module in modules]
    assert found == []


@pytest.mark.parametrize(
    "line",
    [
        "import scipy",
        "def f():\n    from transformers import AutoModel",  # it would fail with no advice
        "require('scipy.signal', 'hf')",
        "messages.require('wandb', 'hf')",
        "require('wandb', 'no_such_extra')",
        "for name in ('wandb', 'scipy'):\n    require(name, 'wandb')",
        "importlib.import_module('peft.utils')",
        "__import__('peft')",
        "importlib.import_module(name)",
    ],
)
def test_an_undeclared_package_is_noticed(line):
    assert len(undeclared(line)) == 1
