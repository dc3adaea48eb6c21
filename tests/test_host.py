"""Importing us changes nothing in the host program, and a run puts back what it sets."""

import contextlib
import csv
import os
import signal
import sys
import time

import pytest
import torch
from forks import TORCHRUN, forked
from helpers import ROOT, finish, randomise
from host_state import blocked_across_a_fork, changes, snapshot
from torch import nn

import plainloop
from plainloop.models import disk, lora
from plainloop.plumbing import host, plugins, signals

IMPORTS = """
import atexit, importlib, os, sys
import safetensors.torch, soundfile, torch.distributed.nn, tqdm, yaml  # they have their own effects
from host_state import changes, snapshot

hooks = []
os.register_at_fork = lambda **_: hooks.append(sys._getframe(1).f_globals["__name__"])
atexit.register = lambda *_: hooks.append(sys._getframe(1).f_globals["__name__"])
before = snapshot()
for name in sys.argv[1:]:
    importlib.import_module(name)
assert changes(before) == {}, changes(before)
assert snapshot()["fork"] == (True, True)
assert not [name for name in hooks if name.startswith("plainloop")], hooks
assert not {"common", "models", "inputs", "plumbing", "tasks"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_importing_every_module_changes_nothing():
    paths = [path for path in ROOT.glob("*.py") if path.stem not in ("plainloop", "__init__")]
    for package in ("inputs", "models", "plumbing", "tasks"):
        paths += (ROOT / package).rglob("*.py")
    names = [".".join(["plainloop", *p.relative_to(ROOT).with_suffix("").parts]) for p in paths]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    finish([sys.executable, "-c", IMPORTS, *names], cwd=ROOT, env=env)


REWARD = """
import beside, no_init.inner
def f(texts, trainer_state):
    from . import relative
    assert not (FAILS and trainer_state.global_step)
    return [len(set(text)) * beside.SCALE for text in texts]
"""
SMALL = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 8, "eval_every": 0}
TINY = SMALL | {"width": 16, "layers": 1, "warm_steps": 3, "warm_batch": 8, "device": "cpu"}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.usefixtures("few_rows")
def test_a_run_puts_back_what_it_sets(fails, tmp_path, monkeypatch):
    (tmp_path / "no_init").mkdir()
    files = {"r.py": REWARD.replace("FAILS", str(fails)), "beside.py": "SCALE = 2"}
    files |= {"relative.py": "", "no_init/inner.py": "", "rows.csv": "prompt,answer\na,1\nb,2\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    keys = TINY | {"data": tmp_path / "rows.csv", "rewards": {f"{tmp_path}/r.py:f": 1}}
    keys |= {"lora_rank": 2, "compile": "true", "out_dir": tmp_path / "run"}
    monkeypatch.setenv("PLAINLOOP_CACHE", str(tmp_path / "cache"))  # so that it warm-starts
    monkeypatch.setattr("plainloop.models.fast_path.through_compiler", lambda function: function)
    plugins.forget()  # other tests load files outside a run
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    csv.field_size_limit(128 << 10)
    torch.manual_seed(123)
    __import__("torch.distributed.nn")

    before, modules = snapshot(), dict(sys.modules)
    failing = pytest.raises(plainloop.UserError, match="AssertionError")
    with failing if fails else contextlib.nullcontext():
        plainloop.run("grpo", "grpo_char", **keys)
    assert changes(before) == {}
    assert blocked_across_a_fork() == (True, True)
    assert all(sys.modules[name] is module for name, module in modules.items())
    new = {name.partition(".")[0] for name in sys.modules.keys() - modules.keys()}
    assert not [name for name in new if name.startswith(("grpo", "mod10", "beside", "no_init"))]
    assert "r" not in new


def test_a_module_that_the_host_imported_is_shared_and_stays(tmp_path, monkeypatch):
    (tmp_path / "hosts_own.py").write_text("VALUE = 1")
    (tmp_path / "r.py").write_text("import hosts_own\ndef f(): return hosts_own")
    plugins.forget()
    monkeypatch.syspath_prepend(tmp_path)
    own, path = __import__("hosts_own"), list(sys.path)
    assert plugins.load_function(f"{tmp_path}/r.py:f", "rewards")() is own
    plugins.forget()
    assert sys.modules.pop("hosts_own") is own and sys.path == path


@pytest.mark.slow
@pytest.mark.parametrize(("hub_shows", "transformers_shows"), [(1, 1), (0, 0), (0, 1), (1, 0)])
def test_a_real_models_run_puts_the_progress_bars_back(
    hub_shows, transformers_shows, checkpoint, tmp_path
):
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    model = checkpoint("gpt2")
    rows = [{"prompt": "the cat", "completion": "sat"}] * 2
    with host.restoring_globals():
        (logging.enable_progress_bar if transformers_shows else logging.disable_progress_bar)()
        (hub.enable_progress_bars if hub_shows else hub.disable_progress_bars)()
        keys = {"steps": 1, "eval_every": 0, "device": "cpu", "out_dir": tmp_path}
        plainloop.run("sft", model=model, data=rows, **keys)
        assert logging.is_progress_bar_enabled() == transformers_shows
        assert hub.are_progress_bars_disabled() != hub_shows


@pytest.mark.slow
def test_a_library_that_the_run_imported_first_keeps_its_own_default():
    program = """
from plainloop.plumbing import host
with host.restoring_globals():
    from transformers.utils import logging
    logging.disable_progress_bar()
print(list(host.progress_bars().values()))
"""
    env = {key: value for key, value in os.environ.items() if "PROGRESS_BARS" not in key}
    assert finish([sys.executable, "-c", program], cwd=ROOT, env=env).stdout == "[True, True]\n"


def test_an_adapter_on_torchs_own_encoder_counts_without_a_gradient_too():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    lora.add_lora(model, 2, 4)
    randomise(model, only="lora_B")
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)
    assert torch.backends.mha.get_fastpath_enabled()


# --------------------------------------------------------------------------------------------------
# Forked children


def test_a_child_dies_of_a_signal_that_comes_at_once_and_the_hosts_mask_holds():
    heard = []
    with signals.signals_handled_by(heard.append):
        assert blocked_across_a_fork() == (True, True)
        for _ in range(20):
            if not (child := os.fork()):
                time.sleep(5)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]


def is_free_for_another_process(path):
    if not (child := os.fork()):
        try:
            disk.lock(path, wait=False)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_a_lock_keeps_out_this_process_and_others(tmp_path):
    with disk.lock(tmp_path / "lock", wait=False):
        with pytest.raises(BlockingIOError):
            disk.lock(tmp_path / "lock", wait=False)
        assert not is_free_for_another_process(tmp_path / "lock")
    assert is_free_for_another_process(tmp_path / "lock")


def test_the_orphan_of_a_killed_run_holds_no_lock(tmp_path):
    until_closed, keeps_it_alive = os.pipe()
    if not (run := os.fork()):
        try:
            with disk.lock(tmp_path / "lock", wait=False):
                if os.fork():
                    os.kill(os.getpid(), signal.SIGKILL)
                os.close(keeps_it_alive)
                os.read(until_closed, 1)
        finally:
            os._exit(0)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(run, 0)[1]) == -signal.SIGKILL
        disk.lock(tmp_path / "lock", wait=False).close()
    finally:
        os.close(keeps_it_alive)
        os.close(until_closed)


# --------------------------------------------------------------------------------------------------
# Under torchrun, one rank says why the run ended

ENDINGS = """
import os, sys, time
sys.path.insert(0, {root!r})
import torch.distributed as dist
from plainloop import common, sft
from plainloop.models import ranks
from plainloop.models.messages import UserError
from plainloop.plumbing import launch

def main(cfg):
    dist.init_process_group("gloo")
    common.gather([])
    if {case!r} == "all":
        raise UserError("the cause")
    if dist.get_rank() == 2:
        if {case!r} == "slow":  # the others hear of it long before it can speak
            ranks.largest(ranks.FAILED)
            time.sleep(1.5)
        if {case!r} == "bug":
            raise KeyError("the " + "cause")
        if {case!r} == "gone":
            os._exit(0)
        raise UserError("the cause")
    common.gather([])

launch.launch(main, sft.Config)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("all", "error: the cause"),
        ("one", "error: the cause"),
        ("slow", "error: the cause"),
        ("bug", "KeyError: 'the cause'"),
        ("gone", "error: another rank has stopped"),
    ],
)
def test_one_rank_speaks_and_it_is_the_one_that_knows(case, line, tmp_path):
    (tmp_path / "job.py").write_text(ENDINGS.format(root=str(ROOT), case=case))
    job = [tmp_path / "job.py", "sft_char", f"out_dir={tmp_path}/run"]
    shown = forked([*TORCHRUN, "--standalone", "--nproc_per_node=3", *job], code=1).stderr
    endings = ("error:", "KeyError", "RuntimeError", "interrupted")
    [said] = [one for one in shown.splitlines() if one.startswith(endings)]
    assert said.startswith(line)
