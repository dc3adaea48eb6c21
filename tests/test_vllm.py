"""grpo.py against a mock of vLLM's server, on loopback. It samples with transformers and peft."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from helpers import VARIED, assert_same_gradient, call, gradients, logged, outcome, refusal

import grpo

pytestmark = pytest.mark.slow


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.adapters = {}
        self.names = []
        self.sampled = 0
        self.offset = 0.0  # added to the log-probabilities that it reports
        self.fault = None  # what goes wrong from the third adapter on
        self.lock = threading.Lock()

    def answer(self, path, body):
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        if path == "/v1/load_lora_adapter":
            base = AutoModelForCausalLM.from_pretrained(self.folder)
            self.names.append(body["lora_name"])
            self.adapters[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        elif path == "/v1/completions":
            with self.lock, torch.no_grad():
                return {"choices": [self.complete(body)]}
        return {}

    def complete(self, body):
        generator = torch.Generator().manual_seed(body["seed"])
        ids, logprobs = [], []
        while len(ids) < body["max_tokens"] and not set(ids) & set(body["stop_token_ids"]):
            logits = self.adapters[body["model"]](torch.tensor([body["prompt"] + ids])).logits
            logp = (logits[0, -1] / body["temperature"]).log_softmax(dim=0)
            ids.append(torch.multinomial(logp.exp(), 1, generator=generator).item())
            wrong = self.fault == "mismatched" and len(self.names) > 2
            if self.fault == "raw":
                logp = logits[0, -1].log_softmax(dim=0)
            logprobs.append(logp[ids[-1]].item() + self.offset - wrong)
        self.sampled += 1
        return {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.path == "/v1/completions" and len(self.server.names) > 2:
            if self.server.fault == "slow":
                time.sleep(2.5)
            if self.server.fault in ("dead", "slow"):
                return
        answer = json.dumps(self.server.answer(self.path, body)).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def servers(checkpoint):
    import peft  # noqa: F401  (not while a request waits)

    started = [Server(checkpoint("llama")) for _ in range(2)]
    for server in started:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


def words(servers, folder, *overrides):
    keys = f"model={servers[0].folder} steps=3 prompts_per_step=2 group_size=2 max_new_tokens=4"
    keys += f" lr=0.02 temperature=0.8 eval_every=0 device=cpu out_dir={folder}"
    keys += f" vllm_urls=[{','.join(server.url for server in servers)}]"
    merged = {word.split("=")[0]: word for word in [*keys.split(), VARIED, *overrides]}
    return ["grpo_hf", *merged.values()]


def test_every_server_samples_with_each_steps_own_adapter(servers, tmp_path):
    call("grpo", *words(servers, tmp_path))
    assert max(logged(tmp_path, "logprob_gap")) < 1e-4 < min(logged(tmp_path, "grad_norm"))
    for server in servers:
        assert (len(set(server.names)), server.sampled, server.adapters) == (3, 6, {})
    assert not list(tmp_path.glob(".plainloop-*"))


def test_the_importance_weight_scales_the_gradient(servers, tmp_path, monkeypatch):
    [plain] = gradients(monkeypatch, "grpo", *words(servers, tmp_path / "a", "steps=1"))
    for server in servers:
        server.offset = -0.1
    [weighted] = gradients(monkeypatch, "grpo", *words(servers, tmp_path / "b", "steps=1"))
    assert_same_gradient(weighted, {name: grad * 1.10517 for name, grad in plain.items()})
    weights = grpo.importance_weights(torch.tensor([[0.0, -1.0]]), torch.tensor([[-3.0, 0.0]]))
    assert weights.flatten().tolist() == pytest.approx([2, 0.36788], abs=1e-5)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("dead", "cannot be reached"),
        ("slow", "vllm_timeout=2"),
        ("mismatched", "and the loss disagree"),
    ],
)
def test_a_failing_server_is_named_and_loses_no_step(fault, said, servers, tmp_path):
    call("grpo", *words(servers[:1], tmp_path / "whole"))
    servers[1].fault = fault
    arguments = words(servers[1:], tmp_path / "run", "save_every=0", "vllm_timeout=2")
    message = refusal(call, "grpo", *arguments)
    assert said in message and servers[1].url in message
    assert (tmp_path / "run/checkpoints/step-00000002.safetensors").exists()
    call("grpo", *words(servers[:1], tmp_path / "run"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_server_that_leaves_the_temperature_out_of_its_logprobs_is_refused(servers, tmp_path):
    servers[0].fault = "raw"
    assert "without the temperature" in refusal(call, "grpo", *words(servers[:1], tmp_path))


@pytest.mark.parametrize("word", ["top_p=0.9", "explore=true", "lora_rank=0", "task=guess"])
def test_what_a_server_cannot_do_is_refused(word, servers, tmp_path):
    assert "vllm_urls cannot be used" in refusal(call, "grpo", *words(servers, tmp_path, word))
