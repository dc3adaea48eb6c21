"""A real script, pasted into an empty project as docs/python.md says, trains there."""

import re
import shutil
import sys

import pytest
from helpers import ROOT, finish, logged

pytestmark = pytest.mark.slow


def paste(folder):
    """Run the page's own commands, in a stand-in for a clone."""
    clone = folder / "clone"
    shutil.copytree(ROOT / "models", clone / "models")
    shutil.copytree(ROOT / "docs/examples", clone / "docs/examples")
    for name in ("common.py", "sft.py", "grpo.py"):
        shutil.copy(ROOT / name, clone)
    page = (ROOT / "docs/python.md").read_text()
    *commands, _ = re.search(r"```bash\n(.*?)\n```", page, re.DOTALL)[1].split("\n")
    finish(["bash", "-ec", "\n".join(commands)], cwd=clone)
    project = (clone / "mine").rename(folder / "mine")
    shutil.rmtree(clone)
    return project


@pytest.mark.parametrize(("script", "sign"), [("sft", -1), ("grpo", 1)])
def test_a_pasted_script_learns_and_resumes(script, sign, checkpoint, tmp_path):
    project = paste(tmp_path)
    assert {path.name for path in (project / "plainloop").iterdir()} == {
        "__init__.py",
        "common.py",
        "models",
    }
    main = project / f"main_for_{script}.py"
    main.write_text(main.read_text().replace("steps=20, lr=2e-3", "steps=40, lr=2e-2"))
    # An installed plainloop must not be what supplies a missing piece.
    main.write_text(main.read_text() + "assert not any('plumbing' in m for m in sys.modules)\n")
    words = [sys.executable, main.name, checkpoint("llama")]

    shown = finish(words, cwd=project).stdout
    before, after = map(float, re.search(r"held-out \w+: (\S+) -> (\S+)", shown).groups())
    assert sign * (after - before) > 0.05
    folder = project / f"runs/my_{script}"
    assert (folder / "final/adapter_model.safetensors").exists()

    main.write_text(main.read_text().replace("steps=40", "steps=42"))
    finish(words, cwd=project)
    assert logged(folder, "step") == list(range(1, 43))
