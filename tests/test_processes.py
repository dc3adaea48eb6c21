"""Real processes, for every script: several ranks, two nodes, kills and signals.

RANKS="2 3 8" tries other counts.
"""

import json
import os
import signal
import socket
import subprocess
import time
from unittest import mock

import pytest
import torch
from forks import TORCHRUN, forked
from helpers import (
    ROOT,
    SCRIPTS,
    command,
    lines,
    logged,
    outcome,
    run,
    run_on,
    write_rows,
)
from test_grpo import half_tied

import sft

pytestmark = pytest.mark.slow
every_script = pytest.mark.parametrize("script", SCRIPTS)
RANKS = [int(n) for n in os.environ.get("RANKS", "3").split()]


def rows(tmp_path, count):
    made = [{"prompt": f"a beep then a hum {i}", "answer": i} for i in range(count)]
    return f"data={write_rows(tmp_path / 'rows.jsonl', made)}"


def assert_same_run(a, b):
    assert (
        logged(a, "grad_norm") == pytest.approx(logged(b, "grad_norm"), rel=1e-3)
        and min(logged(b, "grad_norm")) > 0
    )
    for ours, theirs in zip(lines(a / "samples.jsonl"), lines(b / "samples.jsonl"), strict=True):
        assert ours == {
            k: pytest.approx(v, rel=1e-3, abs=1e-3) if isinstance(v, float) else v
            for k, v in theirs.items()
        }


@every_script
@pytest.mark.parametrize("ranks", RANKS)
def test_any_number_of_ranks_makes_the_same_run(script, ranks, tmp_path, monkeypatch):
    """Batches that do not divide by the ranks, and in evaluation, ranks with nothing to do."""
    words = [rows(tmp_path, 5), "show_every=1"]
    run(script, tmp_path / "alone", *words)
    monkeypatch.setenv("PLAINLOOP_CACHE", str(tmp_path / "cache"))
    done = run_on(ranks, script, tmp_path / "ranks", *words)
    assert_same_run(tmp_path / "ranks", tmp_path / "alone")
    assert done.stderr.count("warm start (once)") == 1


def test_an_adapters_gradients_travel_as_one_message_and_a_large_one_is_not_copied(monkeypatch):
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(4, 3)] * 392 + [(1024, 1024)]]
    for n, p in enumerate(params[1:], start=1):  # the first has no gradient on this rank
        p.grad = torch.full_like(p, n)
    sent = []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x: sent.append(x.add_(0.5)))
    sft.sync_gradients(params)
    assert len(sent) == 2 and sent[1] is params[-1].grad
    assert all((p.grad == n + 0.5).all() for n, p in enumerate(params))


@pytest.mark.parametrize("device", [torch.device("cuda", 1), torch.device("cpu")])
def test_nccl_is_told_its_gpu(device, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with mock.patch("torch.distributed.init_process_group", autospec=True) as init:
        sft.init_distributed(device)
    assert init.call_args.kwargs["device_id"] == (device if device.type == "cuda" else None)


def test_dynamic_sampling_and_minibatches_ignore_the_number_of_ranks(tmp_path):
    words = [*half_tied(tmp_path), "dynamic_sampling=true", "minibatches=3", "loss=cispo"]
    run("grpo", tmp_path / "alone", *words)
    run_on(3, "grpo", tmp_path / "ranks", *words)
    assert_same_run(tmp_path / "ranks", tmp_path / "alone")


@pytest.mark.parametrize("script", ["grpo", "lm_dpo", "flow_dpo", "reinforce"])
def test_two_nodes_save_a_run_that_three_ranks_or_one_resume(script, tmp_path):
    """One row and two samples a step, so that a third rank has nothing to train on."""
    words = [rows(tmp_path, 1), "show_every=1", "eval_every=0"]
    two_samples = {"lm_dpo": ["pairs_per_step=2", "weighting=none"]}
    words += two_samples.get(script, ["prompts_per_step=1", "group_size=2"])
    others = {"flow_dpo": ["lora_rank=2", "online=false"], "grpo": ["temperature=1.5"]}
    words += others.get(script, [])
    run(script, tmp_path / "alone", *words)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [*TORCHRUN, "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    job = command(script, tmp_path / "run", *words, "steps=2")[1:]
    forked(*([*launcher, f"--node_rank={n}", *job] for n in range(2)))
    run_on(3, script, tmp_path / "run", *words, "steps=3")
    run(script, tmp_path / "run", *words)
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize("script", ["lm_dpo", "flow_dpo", "reinforce"])
def test_an_error_on_one_rank_ends_all_and_names_the_row(script, tmp_path):
    words = [
        rows(tmp_path, 5),
        f"rewards={{{ROOT}/tests/rewards.py:fails_on_three: 1}}",
        "eval_every=0",
    ]
    shown = run_on(2, script, tmp_path / "run", *words, code=1).stderr
    assert shown.count("rows.jsonl, line 4: reward/fails_on_three raised ZeroDivisionError") == 1
    assert (
        f'{script}.py", line' not in shown
    )  # torchrun adds a traceback of its own; there is none of ours


# The other scripts write as one of these does.
@pytest.mark.parametrize("script", ["grpo", "lm_dpo", "flow_dpo", "reinforce"])
def test_sigkill_at_any_write_ends_in_the_same_bytes(script, tmp_path):
    """The run ends at step 2, inside its second epoch, and is then continued to step 4."""
    sizes = {"lm_dpo": "pool_size=3"}
    words = [rows(tmp_path, 5), "warm_steps=3", sizes.get(script, "prompts_per_step=3")]
    words += ["show_every=0"]
    words += ["optimizer=soap"] * (script == "grpo")
    run(script, tmp_path / "whole", *words, "steps=2")
    run(script, tmp_path / "whole", *words)
    forked([ROOT / "tests/killer.py", script, tmp_path, *words])
    folders = list(tmp_path.glob("run*"))
    assert len(folders) > 10
    for folder in folders:
        assert outcome(folder) == outcome(tmp_path / "whole"), folder


@pytest.mark.parametrize(
    ("script", "number"),
    # `Run` answers a signal, alike for every script.
    [("sft", signal.SIGINT), ("grpo", signal.SIGTERM), ("flow_dpo", signal.SIGHUP)]
    + [("reinforce", signal.SIGTERM)],
)
def test_a_signal_saves_and_stops(script, number, tmp_path):
    words, log = (
        [rows(tmp_path, 5), "save_every=0", "eval_every=0", "show_every=0"],
        tmp_path / "run/metrics.jsonl",
    )
    ranks = 2 if (number, script) == (signal.SIGTERM, "grpo") else 0
    job = command(script, tmp_path / "run", *words, "steps=100000", ranks=ranks)

    def listen():  # under nohup, or in the background, the signal would be ignored
        signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(job, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        try:
            while not (log.exists() and log.stat().st_size) and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(number)
            shown = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    step = json.loads(log.read_text().splitlines()[-1])["step"]
    assert f"stopped and saved at step {step}" in shown and (
        ranks or process.returncode == 128 + number
    )
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == [
        f"step-{step:08d}.safetensors"
    ]
    if not ranks:
        for name in ("run", "whole"):
            run(script, tmp_path / name, *words, f"steps={step + 2}")
        assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
