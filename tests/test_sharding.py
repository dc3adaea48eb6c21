"""shard=true, on real processes, against one process that holds the whole model."""

import pytest
import torch
from forks import TORCHRUN, forked
from helpers import ROOT, arguments, logged, refusal, run, write_rows
from safetensors.torch import load_file
from test_endings import FAILS_ONCE, saved_steps
from test_rewards import reward_key

pytestmark = pytest.mark.slow
# One launch runs all the scripts, since starting the ranks takes most of the time.
DRIVER = """
import importlib, sys
sys.path.insert(0, {root!r})
from plainloop.models.sampler import sampling_copy
from plainloop.plumbing.config import load_config
from plainloop.models.messages import UserError
from plainloop.plumbing.launch import run_main
from plainloop.plumbing.run import ManagedRun

def check_split(self):
    assert sampling_copy(self.model) is self.model
    states = [t for state in self.optimizer.state.values() for t in state.values() if t.dim()]
    assert sum(t.to_local().nbytes for t in states) < 0.6 * sum(t.numel() * 4 for t in states)
    assert all(t.to_local().untyped_storage().nbytes() < 0.7 * t.numel() * 4 for t in states)

log, restore = ManagedRun.log, ManagedRun.restore
ManagedRun.restore = lambda self, *args: setattr(self, 'model', args[0]) or restore(self, *args)
ManagedRun.log = lambda self, *args: check_split(self) or log(self, *args)
for script, words in {jobs!r}.items():
    module = importlib.import_module(script)
    try:
        run_main(module.main, load_config(module.Config, words))
    except UserError as error:
        print("stopped: " + str(error))
import torch.distributed
torch.distributed.destroy_process_group()
"""


def launch(tmp_path, ranks, jobs):
    (tmp_path / "driver.py").write_text(DRIVER.format(root=str(ROOT), jobs=jobs))
    torchrun = [*TORCHRUN, "--standalone"]
    return forked([*torchrun, f"--nproc_per_node={ranks}", tmp_path / "driver.py"]).stdout


def test_sharded_runs_match_one_process_and_resume_on_another_count(checkpoint, tmp_path):
    """Tied weights, passes that do not divide, a rank with no rows, and an error on one rank."""
    rows = [{"prompt": "the cat" + " sat" * i, "completion": " on the mat"} for i in range(5)]
    marked = [row | {"label": i % 2} for i, row in enumerate(rows)]
    marked += [row | {"completion": " the mat", "label": 1 - row["label"]} for row in marked]
    shared = [f"model={checkpoint('llama')}", f"data={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    shared += ["task=", "warm_steps=null", "lr=1e-3", "micro_batch=1", "steps=6", "save_every=0"]
    failing = reward_key(tmp_path, FAILS_ONCE.replace("STEP", "1"))
    own = {
        "sft": ["rows_per_step=2", "activation_checkpointing=true"],
        "lm_dpo": ["pairs_per_step=5"],
        "kto": [f"data={write_rows(tmp_path / 'marked.jsonl', marked)}"],
        "distill": [f"teacher={checkpoint('gpt2')}"],
        "grpo": ["beta=0.1", "curriculum_steps=0", "group_size=2", "minibatches=2", failing],
    }
    folders = {script: tmp_path / ("run" if script == "grpo" else script) for script in own}

    def jobs(steps):
        words = ["shard=true", f"steps={steps}"]
        return {s: arguments(s, folders[s], *shared, *own[s], *words) for s in own}

    (tmp_path / "broken").touch()
    assert "the judge is down" in launch(tmp_path, 2, jobs(2))
    assert (tmp_path / "run/checkpoints/step-00000001.safetensors").exists()
    (tmp_path / "broken").unlink()
    assert "stopped" not in launch(tmp_path, 3, jobs(4))

    for script, folder in folders.items():
        alone = run(script, tmp_path / f"{script}-alone", *shared, *own[script], "steps=4").folder
        weights = [load_file(f / "final/model.safetensors") for f in (folder, alone)]
        torch.testing.assert_close(*weights, atol=5e-4, rtol=0)  # one step moves a weight by 1e-3
        for each in (folder, alone):
            run(script, each, *shared, *own[script])
        expected = logged(alone, "grad_norm")
        assert (
            logged(folder, "grad_norm") == pytest.approx(expected, rel=1e-3) and min(expected) > 0
        )
        key = {"sft": "loss", "distill": "teacher_kl", "grpo": "sequence_kl"}.get(script, "margin")
        expected = logged(alone, key, "eval")
        assert logged(folder, key, "eval") == pytest.approx(expected, rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(
    ("word", "said"),
    [("lora_rank=2", "lora_rank=0"), ("optimizer=soap", "adamw"), ("model=lstm", "char_lstm")],
)
def test_what_cannot_be_sharded_is_refused_by_name(word, said, tmp_path):
    assert said in refusal(run, "grpo", tmp_path, "shard=true", word)


# The second rank runs out of memory in each job, at another place. That is in a pass of its second
# step or later, and only if the pass has more rows than the job allows.
SHORT_OF_MEMORY = """
import importlib, os, sys, torch
sys.path.insert(0, {root!r})
from plainloop.models import decoder, rows, sampler
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import explain, run_main

read, feed, now = decoder.Decoder.forward, sampler.Decoding.step, dict()

def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")

def is_short():
    log = now["log"]  # the first rank makes it, and may not have got that far
    return os.environ["RANK"] == "1" and log.exists() and '"step": 1' in log.read_text()

def forward(model, tokens):
    size = len(tokens.reply_places) if type(tokens) is rows.PackedBatch else 0
    if model.device.type == "meta" or size <= now["most"] or not is_short():
        return read(model, tokens)
    if now["where"] == "kept":  # it fits only if it is recomputed
        return read(model, tokens) if model.recomputes or not torch.is_grad_enabled() else run_out()
    block, where = model.model.layers[1], now["where"]

    def watch(layer, inputs, y):
        if where == "forward" or (where == "no gradient" and not y.requires_grad):
            run_out()
        if where == "backward" and y.requires_grad:
            y.register_hook(run_out)

    def watch_the_end(layer, inputs, y):
        if where == "last" and y.requires_grad:
            y.register_hook(run_out)

    with block.self_attn.o_proj.register_forward_hook(watch):
        with model.model.embed_tokens.register_forward_hook(watch_the_end):
            return read(model, tokens)

def step(batch):
    if now["where"] == "sampling" and len(batch.prompts) > now["most"] and is_short():
        run_out()
    feed(batch)

decoder.Decoder.forward, sampler.Decoding.step = forward, step
for script, where, most, words in {jobs!r}:
    module = importlib.import_module(script)
    cfg = load_config(module.Config, words)
    now.update(where=where, most=most, log=cfg.folder / "metrics.jsonl")
    try:
        run_main(module.main, cfg)
    except Exception as error:
        # One write, or the two ranks' words could be interleaved.
        print(" ".join([os.environ["RANK"], where, explain(error, module.Config)]), flush=True)
torch.distributed.destroy_process_group()
"""


def test_ranks_go_on_together_when_one_runs_out_of_memory(checkpoint, tmp_path):
    rows = [{"prompt": "the cat" + " sat" * i, "completion": " on the mat"} for i in range(12)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    shared = [f"model={checkpoint('llama')}", f"data={data}", "task=", "warm_steps=null", "lr=1e-3"]
    shared += ["steps=3", "save_every=0", "eval_every=3", "eval_size=6", f"eval_data={data}"]
    own = {"sft": ["rows_per_step=8"], "grpo": ["beta=0.1", "curriculum_steps=0"]}
    survived = [("sft", where, True) for where in ("forward", "backward", "last", "no gradient")]
    survived += [("grpo", where, True) for where in ("no gradient", "sampling")]
    survived += [("sft", "kept", True)]
    survived += [("sft", "backward", False), ("grpo", "forward", False)]
    hopeless = [("sft", "backward", True), ("grpo", "sampling", True)]

    def job(script, where, shard, most):
        folder = tmp_path / f"{script}-{where}-{shard}-{most}"
        most = 0 if where == "kept" else most
        return script, where, most, arguments(script, folder, *shared, *own[script], f"{shard=}")

    jobs = [job(*case, most=2) for case in survived] + [job(*case, most=0) for case in hopeless]
    (tmp_path / "driver.py").write_text(SHORT_OF_MEMORY.format(root=str(ROOT), jobs=jobs))
    shown = forked([*TORCHRUN, "--standalone", "--nproc_per_node=2", tmp_path / "driver.py"])

    alone = {s: run(s, tmp_path / s, *shared, *own[s]).folder for s in own}
    for script, where, shard in survived:
        folder = tmp_path / f"{script}-{where}-{shard}-2"
        expected = logged(alone[script], "grad_norm")
        assert logged(folder, "grad_norm") == pytest.approx(expected, rel=1e-3), folder
        key = "loss" if script == "sft" else "sequence_kl"
        expected = logged(alone[script], key, "eval")
        assert logged(folder, key, "eval") == pytest.approx(expected, rel=1e-2, abs=1e-4)
    assert "tokens in a forward pass" in shown.stderr and "rows sampled at once" in shown.stderr

    for script, where, shard in hopeless:
        assert saved_steps(tmp_path / f"{script}-{where}-{shard}-0")[-1] == 1
    assert "1 backward error: out of memory on a single row" in shown.stdout
    assert "1 sampling error: out of memory while sampling a single row" in shown.stdout
    assert shown.stdout.count("error: ") == 4 and shown.stdout.count("another rank has") == 2
