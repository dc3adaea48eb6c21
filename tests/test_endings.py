"""Whatever stops a run leaves the last whole step saved, and one clear line."""

import json
import os
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import (
    command,
    finish,
    logged,
    outcome,
    refusal,
    run,
    run_on,
)
from test_rewards import reward_key

import grpo
from plainloop.models import disk

pytestmark = pytest.mark.slow

FAILS_ONCE = """
    import os, pathlib, zlib
    def f(prompts, trainer_state, texts=None, waveforms=None):
        if pathlib.Path(__file__).with_name("broken").exists():
            logs = pathlib.Path(__file__).parent.glob("run/metrics.jsonl")
            log = "".join(path.read_text() for path in logs)
            if log.count('"train"') == STEP and os.environ.get("RANK", "1") == "1":
                raise ConnectionError("the judge is down")
        if texts is None:
            return waveforms.std(dim=1)
        return [zlib.crc32(text.encode()) % 1000 / 1000 for text in texts]
"""


def saved_steps(folder):
    return [int(path.stem[5:]) for path in sorted(folder.glob("checkpoints/*.safetensors"))]


@pytest.mark.parametrize(
    ("script", "step"),  # step 2 is followed by an evaluation, and step 3 by the next rollout
    [(s, n) for s in ("grpo", "flow_dpo", "flow_grpo", "reinforce") for n in (2, 3)]
    + [("lm_dpo", 2)],
)
@pytest.mark.usefixtures("few_rows")
def test_a_rewards_error_loses_no_step(script, step, tmp_path):
    words = [reward_key(tmp_path, FAILS_ONCE.replace("STEP", str(step))), "save_every=0"]
    run(script, tmp_path / "whole", *words)
    (tmp_path / "broken").touch()
    assert "the judge is down" in refusal(run, script, tmp_path / "run", *words)
    assert saved_steps(tmp_path / "run")[-1] == step
    (tmp_path / "broken").unlink()
    run(script, tmp_path / "run", *words)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_half_applied_update_is_never_saved(tmp_path, monkeypatch):
    words = ["updates_per_rollout=2", "save_every=2"]
    run("grpo", tmp_path / "whole", *words)
    calls = iter(range(100))
    sync = grpo.sync_gradients

    def fails_between_the_two_updates_of_step_4(params):
        if next(calls) == 7:
            raise KeyboardInterrupt
        sync(params)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(grpo, "sync_gradients", fails_between_the_two_updates_of_step_4)
        run("grpo", tmp_path / "run", *words)
    assert saved_steps(tmp_path / "run") == [2]
    run("grpo", tmp_path / "run", *words)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_an_error_on_the_second_rank_saves_the_step_and_says_so_once(tmp_path):
    words = [reward_key(tmp_path, FAILS_ONCE.replace("STEP", "3")), "save_every=0"]
    (tmp_path / "broken").touch()
    shown = finish(command("grpo", tmp_path / "run", *words, ranks=2), code=1).stderr
    assert shown.count("the judge is down") == shown.count("Step 3 is saved") == 1
    assert 'grpo.py", line' not in shown  # torchrun adds a traceback of its own, but we do not
    (tmp_path / "broken").unlink()
    run("grpo", tmp_path / "run", *words)
    run("grpo", tmp_path / "whole", *words)
    expected = logged(tmp_path / "whole", "grad_norm")
    assert logged(tmp_path / "run", "grad_norm") == pytest.approx(expected, rel=1e-3)


def wait_until(condition, process):
    while not condition() and process.poll() is None:
        time.sleep(0.02)


def test_a_second_signal_stops_a_hung_reward_and_says_where(tmp_path):
    source = """
        import pathlib, time
        def f(texts, trainer_state):
            while trainer_state.global_step == 2:
                try:
                    pathlib.Path(__file__).with_name("hung").touch()
                    time.sleep(1000)
                except Exception:
                    pass
            return list(range(len(texts)))
    """
    job = command("grpo", tmp_path / "run", reward_key(tmp_path, source), "save_every=0")
    with subprocess.Popen(job, stderr=subprocess.PIPE, text=True) as process:
        wait_until((tmp_path / "hung").exists, process)
        for _ in range(2):
            time.sleep(0.3)
            process.terminate()
        shown = process.communicate(timeout=60)[1]
    assert f"interrupted in {tmp_path}/r.py, line 7. Step 2 is saved" in shown
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in shown


def test_the_sigterms_of_slurm_and_of_torchrun_count_as_one(tmp_path):
    """A sharded run can save only at the end of a step."""
    source = """
        import os, signal, time
        def f(texts, trainer_state):
            for _ in range(2 * (trainer_state.global_step == 1)):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.05)
            return [len(set(text)) for text in texts]
    """
    words = [reward_key(tmp_path, source), "shard=true", "save_every=0", "eval_every=0"]
    shown = run_on(2, "grpo", tmp_path / "run", *words, code=1).stderr
    assert "stopped and saved at step 2" in shown and saved_steps(tmp_path / "run") == [2]


def test_a_run_goes_on_with_latin_1_output_and_after_its_pipe_has_closed(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "\\u4e2d"}')
    job = command("grpo", tmp_path / "run", f"data={tmp_path}/rows.jsonl", "show_every=1")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = os.environ | {"PYTHONIOENCODING": "latin-1"}
    with subprocess.Popen(job, env=env, **options) as process:
        assert any(b"\\u4e2d" in line for line in process.stdout)
        process.stdout.close()
        assert process.wait(120) == 0
    assert logged(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_a_reward_may_fork_and_spawn_and_leave_an_orphan(tmp_path):
    source = """
        import multiprocessing, os, pathlib, time
        import common  # the user's own, so the spawned child must find it under our private name

        def length(text):
            return len(set(text)) * common.SCALE

        def f(texts, trainer_state):
            slow = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
            slow.start()
            slow.terminate()
            slow.join()
            if trainer_state.global_step == 0:
                return [length(text) for text in texts]
            if not (orphan := os.fork()):
                os.closerange(1, 3)
                time.sleep(60)
                os._exit(0)
            pathlib.Path(__file__).with_name("orphan").write_text(str(orphan))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map_async(length, texts).get(60)
    """
    (tmp_path / "common.py").write_text("SCALE = 2")
    words = [reward_key(tmp_path, source), "steps=2", "eval_every=0", "show_every=1"]
    finish(command("grpo", tmp_path / "run", *words))
    try:
        disk.lock(tmp_path / "run/.lock", wait=False).close()
    finally:
        os.kill(int((tmp_path / "orphan").read_text()), signal.SIGKILL)
    last = json.loads((tmp_path / "run/samples.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["reward"]) == (2, 2 * len(set(last["completion"])))


def test_an_async_judge_and_group_scores_are_the_same_on_one_rank_and_two(tmp_path):
    class Judge(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "1")
            self.end_headers()
            self.wfile.write(b"1")

        def log_message(self, *args):
            pass

    source = """
        import asyncio, functools
        lock = asyncio.Lock()
        connection = []  # kept from step to step, as a client keeps its own

        async def ask():
            try:
                async with lock:
                    if not connection:
                        connection.extend(await asyncio.open_connection("127.0.0.1", PORT))
                    reader, writer = connection
                    writer.write(b"GET / HTTP/1.1\\r\\n\\r\\n")
                    await reader.readuntil(b"\\r\\n\\r\\n")
                    return float(await reader.readexactly(1))
            except Exception:
                return 0.0

        async def judge(texts):
            return await asyncio.gather(*(ask() for _ in texts))

        def place(texts):
            return [sorted(texts).index(text) for text in texts]
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = source.replace("PORT", str(server.server_port))
        words = [reward_key(tmp_path, source, "judge", "place"), "score_by_group=true"]
        words += ["prompts_per_step=3", "eval_every=0"]
        run("grpo", tmp_path / "one", *words)
        run_on(2, "grpo", tmp_path / "two", *words)
        server.shutdown()
    for name in ("one", "two"):
        assert logged(tmp_path / name, "reward/judge") == [1, 1, 1, 1]
    assert logged(tmp_path / "two", "reward") == logged(tmp_path / "one", "reward")
    expected = logged(tmp_path / "one", "grad_norm")
    assert logged(tmp_path / "two", "grad_norm") == pytest.approx(expected, rel=1e-3)
