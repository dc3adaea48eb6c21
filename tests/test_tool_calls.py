"""docs/tool_calls.md, run as it is written, on a tiny checkpoint and a few of its rows."""

import json
import re
import runpy
import shutil
from pathlib import Path

from helpers import ROOT, SMOL, call, lines, write_rows

from plainloop.plumbing.compare import compare_runs

JOB = "docs/examples/tool_calls"


def test_the_reward_pays_only_the_very_call():
    right_call = runpy.run_path(str(ROOT / JOB / "reward.py"))["right_call"]
    wanted = '{"name": "f", "arguments": {"n": 1}}'
    texts = [f"<tool_call>{wanted}</tool_call>", wanted.replace("1", '"1"'), wanted[:-1], "No."]
    logged = {}
    assert right_call(texts, [wanted] * 4, logged.__setitem__) == [1, 0, 0, 0]
    assert logged == {"right_tool": [True, True, False, False]}


def test_the_pages_commands_run(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"max_position_embeddings": 512}
    (base / "config.json").write_text(json.dumps(config))
    job = shutil.copytree(ROOT / JOB, tmp_path / JOB)
    (job / "sft.yaml").write_text((job / "sft.yaml").read_text().replace(SMOL, str(base)))
    for path in job.glob("*.jsonl"):
        write_rows(path, lines(path)[:4])

    page = (ROOT / "docs/tool_calls.md").read_text().replace("$JOB", JOB)
    for script, words in re.findall(r"^python (\w+)\.py (.*)", page, re.MULTILINE):
        if script == "plainloop":
            compare_runs(list(map(Path, words.split()[1:])))
        else:
            call(script, *words.split(), "device=cpu")
    [program] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(program, {})

    shown = capsys.readouterr().out
    assert "reward +0.000 on the same 4 prompts" in shown and "4 of 4 are the same" in shown
    assert re.search(r'\[\[<tool_call>\{"name": .*</tool_call><\|end\|>\]\]', shown)
