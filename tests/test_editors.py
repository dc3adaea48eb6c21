"""Go-to-definition works in a fresh clone of any name, with nothing installed."""

import ast
import json
import shutil
import subprocess

import pytest
from helpers import ROOT, SCRIPTS

PYRIGHT = ["npx", "--yes", "pyright@1.1.414"]
PACKAGES = ["inputs", "models", "plumbing", "tasks"]


def test_every_module_has_its_link():
    modules = {path.name for path in ROOT.glob("*.py")} - {"plainloop.py"}
    for name in [*modules, *PACKAGES]:
        link = ROOT / ".editor/plainloop" / name
        assert link.resolve() == ROOT / name, f"ln -s ../../{name} .editor/plainloop/{name}"


def our_imports(script):
    for node in ast.walk(ast.parse((ROOT / f"{script}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("plainloop"):
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npx"), reason="pyright needs Node.js")
def test_pyright_resolves_every_name_that_a_script_imports(tmp_path):
    clone = tmp_path / "any name"
    for name in [*PACKAGES, ".editor"]:
        shutil.copytree(ROOT / name, clone / name, symlinks=True)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
        shutil.copy(path, clone)
    imports = sorted({pair for script in SCRIPTS for pair in our_imports(script)})
    imports += [("plainloop", "run"), ("plainloop.grpo", "grpo_loss")]
    # The last two show that a failure would be seen.
    imports += [("plainloop.models", "no_such_name"), ("plainloop.no_such_module", "x")]
    lines = [f"from {module} import {name}" for module, name in imports]
    (clone / "imports.py").write_text("\n".join(lines))

    words = [*PYRIGHT, "--outputjson", "imports.py"]
    done = subprocess.run(words, cwd=clone, capture_output=True, text=True, timeout=400)
    assert done.stdout, done.stderr
    problems = json.loads(done.stdout)["generalDiagnostics"]
    assert [lines[problem["range"]["start"]["line"]] for problem in problems] == lines[-2:]
