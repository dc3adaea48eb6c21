"""Sampling on vLLM servers, for grpo.py under LoRA.

The servers hold the base model. Before each rollout we save the adapter and have every server load
it. Only token ids cross the wire, so the server's tokenizer plays no part. docs/scale.md says how
to start one.

A server's kernels round differently from ours, so it samples from a slightly different policy than
the one that we train. grpo.py corrects the loss for that, and checks that the gap is small.
"""

import http.client
import json
import secrets
import shutil
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from . import lora
from .decoder import LM
from .messages import UserError
from .ranks import AnotherRankFailed, check_in, rank
from .sampler import Completion, completion
from .saving import network
from .tokenizer import Tokenizer

ADVICE = "Does it serve the same base model, with --logprobs-mode processed_logprobs?"
SMALLEST_SKEW = 0.02  # a gap under this is no evidence of anything
CHECKED_TOKENS = 64  # of each server's replies, in every batch
CHECKED_ROWS = 8
MOST_REQUESTS = 256  # open at once, from each rank

# The servers are on the user's own network, so a proxy for the web must not get in between.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Reply(NamedTuple):
    ids: list[int]
    logprobs: list[float]  # the server's own


class Servers:
    def __init__(self, urls: Sequence[str], timeout: float, scratch: Path) -> None:
        """`scratch` is a folder that the servers can read. The adapter lies there for a while."""
        self.urls = [url.rstrip("/").removesuffix("/v1") for url in urls]
        self.timeout = timeout
        self.scratch = scratch.absolute()
        self.adapter = ""  # the name under which the servers have our weights, while they do
        for url in self.urls:
            if not url.startswith(("http://", "https://")):
                raise UserError(f"vllm_urls: write {url} as http://HOST:PORT")
            self.request(url, "/v1/models")  # is it there?

    def request(self, url: str, path: str, body: dict[str, Any] | None = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        try:
            with OPENER.open(request, timeout=self.timeout) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            said = " ".join(error.read().decode(errors="replace").split())[:300]
            problem = f"answered {path} with {error.code}: {said}. See docs/scale.md for its flags"
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            problem = f"cannot be reached: {reason}"
            if isinstance(reason, TimeoutError):
                problem = f"gave no answer in vllm_timeout={self.timeout:g} seconds"
        raise UserError(f"vllm_urls: {url} {problem}")

    @contextmanager
    def serving(self, model: LM) -> Iterator[None]:
        """Inside this, every server has the model's present adapter. Every rank must enter it."""
        # The name is always new: under a name that it knows, vLLM keeps the old weights in silence.
        self.adapter = f"plainloop-{check_in(secrets.randbits(60)):x}"  # the same on every rank
        folder = self.scratch / f".{self.adapter}"
        try:
            problem = ""
            if rank() == 0:
                lora.save_adapter(network(model), folder, task_type="CAUSAL_LM")
                problem = self.load_everywhere(str(folder))
            if check_in(len(problem)):  # the other ranks wait here, and stop too
                raise UserError(problem) if problem else AnotherRankFailed()
            yield
            check_in()  # no rank is still sampling
        finally:
            if rank() == 0:
                self.unload_everywhere()
                shutil.rmtree(folder, ignore_errors=True)

    def load_everywhere(self, folder: str) -> str:
        """Returns what went wrong, if anything."""
        try:
            for url in self.urls:
                body = {"lora_name": self.adapter, "lora_path": folder}
                self.request(url, "/v1/load_lora_adapter", body)
        except UserError as error:
            return str(error)
        return ""

    def unload_everywhere(self) -> None:
        for url in self.urls:
            with suppress(UserError):  # a server that has died is reported by the request it failed
                self.request(url, "/v1/unload_lora_adapter", {"lora_name": self.adapter})

    def writer(
        self, model: LM, tokenizer: Tokenizer, max_new_tokens: int, temperature: float
    ) -> Callable[..., list[Completion]]:
        """The servers, in the form of a `common.Writer`."""

        def write(examples: Sequence[Any], rngs: Any) -> list[Completion]:
            prompts = [example.prompt_ids for example in examples]
            return self.generate(model, tokenizer, prompts, rngs, max_new_tokens, temperature)

        return write

    def generate(
        self,
        model: LM,
        tokenizer: Tokenizer,
        prompts: Sequence[Sequence[int]],
        rngs: Sequence[np.random.Generator],
        max_new_tokens: int,
        temperature: float,
    ) -> list[Completion]:
        """One request for each row, all at once: the server does the batching."""
        # Neighbouring rows go to one server, which can then reuse the prompt of a group.
        shares = [i * len(self.urls) // len(prompts) for i in range(len(prompts))]
        urls = [self.urls[(share + rank()) % len(self.urls)] for share in shares]
        options = {
            "model": self.adapter,
            "max_tokens": max_new_tokens,
            "temperature": temperature,
            # The checkpoint's own sampling defaults must not apply: the loss knows nothing of them.
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": tokenizer.eos_ids,
            "logprobs": 0,
            "return_token_ids": True,
        }
        bodies = []
        for prompt, rng in zip(prompts, rngs, strict=True):
            bodies.append(options | {"prompt": list(prompt), "seed": int(rng.integers(2**62))})
        with ThreadPoolExecutor(MOST_REQUESTS) as pool:
            replies = list(pool.map(self.complete, urls, bodies))

        for url in self.urls:
            rows = [i for i in range(len(urls)) if urls[i] == url]
            own = [(prompts[i], replies[i]) for i in rows]
            check_server(url, model, own, temperature)

        completions = []
        for url, prompt, reply in zip(urls, prompts, replies, strict=True):
            # A server reports no entropy. The mean of -log p over its tokens estimates that.
            surprises = [-logp for logp in reply.logprobs]
            completions.append(completion(tokenizer, prompt, *reply, surprises))
            completions[-1].server = url
        return completions

    def complete(self, url: str, body: dict[str, Any]) -> Reply:
        answer = self.request(url, "/v1/completions", body)
        with suppress(ValueError, LookupError, TypeError):
            choice = json.loads(answer)["choices"][0]
            ids = [int(token) for token in choice["token_ids"]]
            logprobs = [float(logp) for logp in choice["logprobs"]["token_logprobs"]]
            if ids and len(ids) == len(logprobs):
                return Reply(ids, logprobs)
        raise UserError(f"vllm_urls: {url} did not return token ids with their log-probabilities")


@torch.no_grad()
def check_server(
    url: str, model: LM, rows: list[tuple[Sequence[int], Reply]], temperature: float
) -> None:
    """Refuse tokens that the model cannot read, and log-probabilities of the wrong kind."""
    if not all(0 <= token < model.vocab_size for _, reply in rows for token in reply.ids):
        raise UserError(f"vllm_urls: {url} returned a token that this model lacks. {ADVICE}")
    if temperature in (0, 1):
        return

    def gap_at(temperature: float) -> float:
        gaps: list[float] = []
        for prompt, reply in rows[:CHECKED_ROWS]:
            if ids := reply.ids[: CHECKED_TOKENS - len(gaps)]:
                ours = model.logprobs([prompt], [ids], temperature)[0].tolist()
                gaps += [abs(ours[t] - reply.logprobs[t]) for t in range(len(ids))]
        return sum(gaps) / max(len(gaps), 1)

    # By default vLLM reports log p from before the temperature. That gap is small enough to pass
    # for rounding, but it would skew every importance weight. Ours at temperature 1 then fit it.
    gap = gap_at(temperature)
    if gap > SMALLEST_SKEW and gap_at(1) < gap / 2:
        raise UserError(
            f"vllm_urls: {url} reports log-probabilities without the temperature. "
            "Start it with --logprobs-mode processed_logprobs"
        )
