"""The three whole programs in docs/examples/ say and do what the scripts do.

After changing a script's loss, paste it into its program with:  python tests/test_examples.py
"""

import ast
import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
SCRIPT_OF = {"sft": "sft", "dpo": "lm_dpo", "grpo": "grpo"}
every_program = pytest.mark.parametrize("name", SCRIPT_OF)


def program_path(name):
    return ROOT / f"docs/examples/whole_{name}.py"


def loss_source(path, name):
    source = path.read_text()
    nodes = [node for node in ast.parse(source).body if getattr(node, "name", "") == f"{name}_loss"]
    return ast.get_source_segment(source, *nodes)


if __name__ == "__main__":
    for name, script in SCRIPT_OF.items():
        path = program_path(name)
        fresh = loss_source(ROOT / f"{script}.py", name)
        path.write_text(path.read_text().replace(loss_source(path, name), fresh))
    sys.exit()

from helpers import assert_same_gradient, finish, gradients, randomise, replay, write_rows  # noqa: E402

from plainloop.models import lora  # noqa: E402


@every_program
def test_the_pasted_loss_is_the_scripts(name):
    script = ROOT / f"{SCRIPT_OF[name]}.py"
    assert loss_source(program_path(name), name) == loss_source(script, name), __doc__


@pytest.mark.slow
def test_each_program_runs_in_an_empty_folder_and_peft_reads_its_adapter(checkpoint, tmp_path):
    from peft import AutoPeftModelForCausalLM

    for path in [ROOT / "models/lora.py", *map(program_path, SCRIPT_OF)]:
        shutil.copy(path, tmp_path)
    # One process runs all three as __main__, since importing transformers takes most of the time.
    driver = f"""
import os, runpy, sys
for name in {list(SCRIPT_OF)}:
    sys.argv = [f"whole_{{name}}.py", {str(checkpoint("llama"))!r}, "2"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    os.rename("adapter", name)
assert not {{"common", "models", "plumbing", "plainloop"}} & set(sys.modules)
"""
    shown = finish([sys.executable, "-E", "-c", driver], cwd=tmp_path).stdout
    assert len(re.findall(r"^step 2: ", shown, re.MULTILINE)) == 3
    for name in SCRIPT_OF:
        model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / name)
        assert all(p.any() for key, p in model.named_parameters() if "lora_B" in key)


@pytest.fixture
def compare(checkpoint, tmp_path, monkeypatch):
    """compare(name) -> (the program, a function that runs it, a function that checks the script).

    Both start from one adapter, whose B is not zero, so that A has a gradient too.
    """
    monkeypatch.setitem(sys.modules, "lora", lora)
    monkeypatch.chdir(tmp_path)
    folder = str(checkpoint("llama"))
    names = {}
    seen = []
    add_lora = lora.add_lora
    clip = torch.nn.utils.clip_grad_norm_

    def add_and_save(model, **options):
        add_lora(model, **options)
        lora.save_adapter(randomise(model, 0.05, only="lora_B"), "start")
        names.update((p, key) for key, p in model.named_parameters())

    def record_and_clip(params, limit):
        seen.append({names[p]: p.grad.clone() for p in params})
        return clip(params, limit)

    def start(name):
        spec = importlib.util.spec_from_file_location(name, program_path(name))
        program = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(program)

        def run_program(steps):
            with monkeypatch.context() as patch:
                patch.setattr(lora, "add_lora", add_and_save)
                patch.setattr(torch.nn.utils, "clip_grad_norm_", record_and_clip)
                program.main(folder, steps)

        def check_script(rows, *words):
            script = SCRIPT_OF[name]
            data = write_rows(tmp_path / "rows.jsonl", rows)
            Path("config.yaml").write_text(f"lora_rank: 16\nlr: {program.LEARNING_RATE}\n")
            words += (f"model={folder}", f"adapter={tmp_path}/start", f"data={data}")
            words += (f"steps={len(seen)}", "eval_every=0", "out_dir=run", "device=cpu")
            ours = gradients(monkeypatch, script, "config.yaml", *words)
            assert_same_gradient(seen[0], ours[0])
            for later, expected in zip(seen[1:], ours[1:], strict=True):
                assert_same_gradient(later, expected, tolerance=2e-3)  # Adam magnifies rounding

        return program, run_program, check_script

    return start


@pytest.mark.slow
def test_the_sft_programs_gradients_are_the_scripts(compare):
    program, run_program, check_script = compare("sft")
    program.ROWS = program.ROWS[: program.ROWS_PER_STEP]
    run_program(steps=2)
    rows = [{"prompt": question, "completion": reply} for question, reply in program.ROWS]
    check_script(rows, f"rows_per_step={len(rows)}")


@pytest.mark.slow
def test_the_dpo_programs_gradients_are_the_scripts(compare, checkpoint):
    """The second step is the first in which the model differs from its reference."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama"))
    program, run_program, check_script = compare("dpo")
    program.ROWS = program.ROWS[: program.PAIRS_PER_STEP]
    run_program(steps=2)
    rows = []
    for question, chosen, rejected in program.ROWS:
        row = {"prompt": question, "chosen": chosen, "rejected": rejected}
        # Left to itself the script would also score the line break that follows the end token.
        row["chosen_ids"] = program.encode_reply(tokenizer, chosen)
        row["rejected_ids"] = program.encode_reply(tokenizer, rejected)
        rows.append(row)
    check_script(rows, f"pairs_per_step={len(rows)}", f"beta={program.BETA}")


@pytest.mark.slow
def test_the_grpo_programs_gradient_is_the_scripts(compare, monkeypatch):
    program, run_program, check_script = compare("grpo")
    program.ROWS = program.ROWS[-program.PROMPTS_PER_STEP :]
    sample_group = program.sample_group
    reward = program.reward
    groups = {}
    scores = []

    def keep_group(model, tokenizer, prompt):
        # A random model seldom stops, so make one reply short.
        other_end = 3  # the script stops at it too, and the program does not
        replies = sample_group(model, tokenizer, prompt)
        replies = [[5 if token == other_end else token for token in ids] for ids in replies]
        groups[tuple(prompt)] = [replies[0][:3] + [tokenizer.eos_token_id], *replies[1:]]
        return groups[tuple(prompt)]

    def keep_score(text, answer):
        scores.append(reward(text, answer))
        return scores[-1]

    program.sample_group = keep_group
    program.reward = keep_score
    run_program(steps=1)

    replies = [reply for group in groups.values() for reply in group]
    score_of = {json.dumps(reply): score for reply, score in zip(replies, scores, strict=True)}
    lookup = f"[{score_of}[str(ids)] for ids in completion_ids]"
    Path("replay.py").write_text(f"def score(completion_ids): return {lookup}")

    replay(monkeypatch, lambda n, prompt: groups[tuple(prompt)].pop())
    check_script(
        [{"prompt": question} for question, _ in program.ROWS],
        f"prompts_per_step={program.PROMPTS_PER_STEP}",
        f"group_size={program.GROUP_SIZE}",
        f"max_new_tokens={program.MAX_NEW_TOKENS}",
        "rewards={replay.py:score: 1}",
    )
