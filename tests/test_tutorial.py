"""docs/tutorial.md quotes the real code, and its training commands run."""

import re
import shlex

import pytest
from helpers import ROOT, SMOL, call

PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_quoted_code_is_the_scripts():
    files = ["sft.py", "sft.py", "lm_dpo.py", "grpo.py", "grpo.py", "docs/examples/time_reward.py"]
    for file, quote in zip(files, blocks("python"), strict=True):
        source = map(str.strip, (ROOT / file).read_text().splitlines())
        for line in quote.splitlines():
            assert line in source, (file, line)  # `in` uses up the iterator, so the order counts


@pytest.mark.slow
def test_the_training_commands_run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    text = "".join(blocks("bash")).replace("\\\n", "").replace(SMOL, str(checkpoint("llama")))
    for line in text.splitlines():
        _, script, *words = shlex.split(line)
        if script == "plainloop.py":
            continue
        keys = dict(word.split("=", 1) for word in words) | {"steps": 1, "eval_size": 2}
        if script == "grpo.py":  # a random model's rewards all tie, so it needs another signal
            keys["entropy_weight"] = 0.01
        call(script.removesuffix(".py"), *(f"{key}={value}" for key, value in keys.items()))
        assert (tmp_path / keys["out_dir"] / "final").is_dir()
