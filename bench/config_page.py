"""Write the tables of docs/config.md from the scripts' own keys: python -m bench.config_page"""

import importlib

from bench.measure import ROOT, fill_in, table
from plainloop.plumbing.settings import describe

PAIRS = ("lm_dpo", "kto", "reward_model")
TUNING = ("sft", *PAIRS, "grpo", "distill")
LM = (*TUNING, "reinforce")
FLOW = ("flow_dpo", "flow_grpo")
# A key stands in the first section whose scripts all have it, with one default and one meaning.
SECTIONS = {
    "All scripts": LM + FLOW,
    "Language models: all but the flow scripts": LM,
    "Training a language model: all of those but `reinforce.py`": TUNING,
    "Preferences: `lm_dpo.py`, `kto.py` and `reward_model.py`": PAIRS,
    "Flow models: `flow_dpo.py` and `flow_grpo.py`": FLOW,
    **{f"`{script}.py`": (script,) for script in LM + FLOW},
}


def tables() -> str:
    left = {script: describe(importlib.import_module(script).Config) for script in LM + FLOW}
    sections = []
    for title, scripts in SECTIONS.items():
        shared = [key for key in left[scripts[0]] if all(key in left[s] for s in scripts)]
        for script in scripts:
            left[script] = [key for key in left[script] if key not in shared]
        rows = [[f"`{key}`", f"`{default}`", meaning] for key, default, meaning in shared]
        sections.append(f"## {title}\n\n" + table(["Key", "Default", "Meaning"], rows))
    return "\n".join(sections)


if __name__ == "__main__":
    fill_in(ROOT / "docs/config.md", {"keys": tables()})
