"""Environments for grpo.py: a class with state, which the model acts on over several turns.

docs/environments.md says how to write one. An episode is one long completion, in which only the
model's own tokens are taught:

    prompt | turn 1, end | what the template writes next | turn 2, end | ...
             '- taught -'  '---------- masked ----------'  '- taught -'

Sampled ids are kept as they were sampled. Encoding their text again could give other ids, and the
loss would then score something that the model never wrote.

With tools, the template shows the model a JSON schema of each. The model answers with

    <tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>

or in whatever form its template has, and the result comes back in a turn of the role "tool". A call
is only ever parsed, and looked up among the tools; nothing that the model wrote is executed.
"""

import contextlib
import copy
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from plainloop.common import Example
from plainloop.inputs.calls import as_text, call_all, wanted_by
from plainloop.inputs.column_layouts import Columns, Layout, prompt_layout
from plainloop.inputs.conversations import read_and_taught
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.rewards import Rewards, all_succeed
from plainloop.inputs.row import Row
from plainloop.models.chat import Messages, said, split_reply_start
from plainloop.models.chat_template import MARK
from plainloop.models.messages import UserError, require, say
from plainloop.models.sampler import Completion
from plainloop.plumbing.plugins import blame, users_code

NOT_TOOLS = ("reset", "get_reward", "parse_tool_calls")
CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class Environment:
    """The user's class. Each rollout gets an instance of its own."""

    def __init__(
        self, factory: Callable[[], Any], encoder: Encoder, max_new_tokens: int, max_turns: int
    ) -> None:
        self.factory = factory
        self.encoder = encoder
        self.max_new_tokens = max_new_tokens  # in a turn
        self.max_turns = max_turns
        self.example = self.new_instance()  # only to look at; it never plays
        if not hasattr(self.example, "reset"):
            raise UserError("environment: the class needs a method reset(self, **row)")

        # `step(text)` means plain turns. But a class for TRL may have a tool that is named `step`.
        step: Any = getattr(self.example, "step", None)
        takes_text = step and wanted_by(step, {"text": ""})
        is_documented_as_a_tool = "Args:" in str(step.__doc__)
        self.is_plain = bool(step) and (bool(takes_text) or not is_documented_as_a_tool)
        self.tools = {} if self.is_plain else describe_tools(self.example)
        say(f"the environment's tools are: {', '.join(self.tools) or 'none'}")
        self.parse_calls: Callable[[str], list[Any]] = lambda text: []
        if self.tools and not hasattr(self.example, "parse_tool_calls"):
            self.parse_calls = call_parser(encoder.tokenizer, list(self.tools.values()))

    def new_instance(self) -> Any:
        with users_code("making the environment, with no arguments, raised"):
            return self.factory()

    def layout(self, columns: Columns) -> Layout:
        layout = prompt_layout(columns, if_blank=[said("user", "")])  # `reset` may give a prompt
        # The template shows the tools to the model.
        tools = {"tools": list(self.tools.values())} if self.tools else {}
        return replace(layout, convert=lambda row: layout.convert(row) | tools)

    def problem(self, row: Row) -> str:
        """Rows with one prompt are different problems if `reset` can tell them apart."""
        seen = for_reset(self.example, row)
        return json.dumps([row["prompt"], seen], sort_keys=True, default=str)

    @property
    def identity(self) -> list[Any]:
        """What the encoded rows depend on."""
        return [self.tools, inspect.signature(self.example.reset)]

    @property
    def has_own_reward(self) -> bool:
        return hasattr(self.example, "get_reward")

    def play(
        self,
        generate: Callable[..., list[Completion]],  # (prompts, generators, length cap)
        examples: Sequence[Example],
        rngs: Sequence[np.random.Generator],
    ) -> list[Any]:
        """A whole episode for each row. All sample their first turn together, then their second."""
        rows: list[Any] = [example.columns for example in examples]
        episodes = list(map(partial(Episode, self, self.encoder), rows, rngs))
        for episode, result in zip(episodes, call_all(e.reset for e in episodes), strict=True):
            episode.begin(result)

        playing = episodes
        while playing:
            by_cap = defaultdict(list)  # all have one cap, but for those near the context's end
            for episode in playing:
                by_cap[min(self.max_new_tokens, episode.room())].append(episode)
            for cap, batch in by_cap.items():
                so_far = [[*episode.prompt, *episode.ids] for episode in batch]
                # A turn has a generator of its own.
                turn_rngs = [np.random.default_rng(e.rng.integers(2**63)) for e in batch]
                for episode, turn in zip(batch, generate(so_far, turn_rngs, cap), strict=True):
                    episode.add_turn(turn)

            actions = [episode.actions() for episode in playing]
            results = iter(call_all(action for own in actions for action in own))
            turns = zip(playing, actions, strict=True)
            playing = [e for e, own in turns if e.observe(list(islice(results, len(own))))]
        return episodes


def score_episodes(
    rewards: Rewards,
    examples: Sequence[Example],
    episodes: Sequence[Any],
    groups: Sequence[int],
    steps_done: int,
) -> list[dict[str, Any]]:
    """Rewards are also handed the instances, and each episode as TRL would hand it."""
    lists = {
        "environments": [episode.instance for episode in episodes],
        "texts": [episode.last_turn for episode in episodes],
        "completions": [rewards.as_asked(e.row, e.last_turn, e.messages) for e in episodes],
    }
    scores = rewards.score_text([e.row for e in episodes], episodes, steps_done, groups, **lists)
    return [own | {"turns": e.turns} for own, e in zip(scores, episodes, strict=True)]


def for_reset(instance: Any, row: Row) -> dict[str, Any]:
    """The columns that `reset` asks for, under our names or as the file spells them."""
    columns = row | {written: row[name] for written, name in row.spelled.items()}
    return wanted_by(instance.reset, columns)


def own_rewards(environments: list[Any]) -> list[Any]:
    return all_succeed(instance.get_reward for instance in environments)


def describe_tools(instance: Any) -> dict[str, Any]:
    """Every public method is a tool. Its JSON schema comes from its hints and its docstring."""
    schemas = {}
    for name, _ in inspect.getmembers(type(instance), inspect.isfunction):  # in TRL's order
        if not name.startswith("_") and name not in NOT_TOOLS:
            utils = require("transformers.utils", "hf", "an environment with tools")
            with users_code(
                f"environment: the tool {name} needs type hints and a docstring with Args, or a "
                "name that starts with _ if it is no tool:"
            ):
                schemas[name] = utils.get_json_schema(getattr(instance, name))
    return schemas


def call_parser(tokenizer: Any, tools: list[Any]) -> Callable[[str], list[Any]]:
    """A function from a turn to its calls. It must read back a call that the template writes."""

    def tagged_json(text: str) -> list[Any]:
        # A call that the model only thought about is not made.
        written = CALL.findall(text.rpartition(tokenizer.thought_tags[1])[2])
        return call_all(partial(json.loads, one) for one in written)

    def by_transformers(text: str) -> list[Any]:
        parsed = tokenizer.hf.parse_response(text + tokenizer.turn_end, prefix=opened, tools=tools)
        return [call["function"] for call in parsed.get("tool_calls") or []]

    call = {"name": tools[0]["function"]["name"], "arguments": {"a": "b"}}
    chat = [said("user", "Go."), said("assistant", "")]
    chat[1]["tool_calls"] = [{"type": "function", "function": call}]
    opened = written = ""
    with contextlib.suppress(ValueError):  # the template's own error. Then each row will name it
        opened = tokenizer.render(chat[:1], True, {"tools": tools})
        written = tokenizer.unended(read_and_taught(tokenizer, chat, {"tools": tools})[1])
    # If the template cannot write calls at all, each row will be refused for that.
    if tagged_json(written) == [call] or call["name"] not in written:
        return tagged_json

    schemas: Any = None
    if not tokenizer.hf.response_template:  # the checkpoint does not say how to read its calls
        what = "environment: without a method parse_tool_calls(text), reading this model's calls"
        schemas = require("trl.chat_template_utils", "trl", what)
    with contextlib.suppress(Exception):  # whatever the reason, the refusal below says what to do
        if schemas:
            schemas.add_response_schema(tokenizer.hf)
        if by_transformers(written) == [call]:
            return by_transformers
    raise UserError(
        "environment: we cannot read tool calls in the form that this model's template writes. "
        "Give the class a method parse_tool_calls(text), as in docs/environments.md"
    )


def as_call(parsed: Any) -> dict[str, Any]:
    """{"name": ..., "arguments": {...}}, with a "mistake" if the call cannot be made."""
    if isinstance(parsed, dict) and isinstance(parsed.get("name"), str):
        if isinstance(arguments := parsed.get("arguments", {}), dict):
            return {"name": as_text(parsed["name"]), "arguments": arguments}
    mistake = 'a call must be {"name": ..., "arguments": {...}}'
    if isinstance(parsed, BaseException):
        mistake = f"the call is not valid JSON: {parsed}"
    return {"name": "unknown", "arguments": {}, "mistake": mistake}


def extended(prompt: str | Messages, text: str) -> str | Messages:
    if isinstance(prompt, str):
        return prompt + text
    messages = copy.deepcopy(prompt)
    users = [message for message in messages if message["role"] == "user"]
    (users or messages)[-1]["content"] += text
    return messages


class Episode(Completion):
    """A Completion that grows. Its `text` is the whole exchange, and `last_turn` the answer."""

    tool_calls: list[Any]

    def __init__(
        self, environment: Environment, encoder: Encoder, row: Row, rng: np.random.Generator
    ) -> None:
        super().__init__(ids=[], logprobs=[], sampled=[], text="", finished=True, tool_calls=[])
        self.environment = environment
        self.instance = environment.new_instance()
        self.tokenizer = encoder.tokenizer
        self.row = row
        self.rng = rng
        self.opening: Any = encoder.prepared(row)  # plain text, or messages
        self.arguments = encoder.arguments(row)
        self.messages: Messages = []  # all that follows the opening
        self.calls: list[dict[str, Any]] = []  # those of the latest turn
        self.last_turn = ""
        self.turns = 0

    def room(self) -> int:
        """How many more tokens fit in the model's context."""
        return self.tokenizer.context - len(self.prompt) - len(self.ids)

    def checked(self, method: str, result: Any) -> str | None:
        """A failure of the environment itself ends the run, with the row that it failed on."""
        if isinstance(result, BaseException):
            raise self.row.error(f"the environment's {method} raised {blame(result)}")
        if not isinstance(result, str | None):
            raise self.row.error(
                f"the environment's {method} must return text or None, not {result!r:.40}"
            )
        return result and as_text(result)

    def rendered(self, prompt: str | Messages) -> str:
        try:
            return self.tokenizer.prompt_text(prompt, self.arguments)
        except ValueError as error:
            raise self.row.error(str(error)) from None

    def reset(self) -> Any:
        return self.instance.reset(**copy.deepcopy(for_reset(self.instance, self.row)))

    def begin(self, result: Any) -> None:
        """Make the prompt. What `reset` returned goes at the end of its last user message."""
        observation = self.checked("reset", result) or ""
        self.opening = extended(self.opening, self.tokenizer.as_text(observation))
        self.row = copy.copy(self.row)  # the rewards must read the prompt that the model did
        self.row["prompt"] = extended(self.row["prompt"], observation)
        self.rendered(self.opening)  # so that a template's error names the row
        self.prompt = self.tokenizer.prompt_ids(self.opening, self.arguments)
        if self.room() < 1:
            raise self.row.error(
                f"with what the environment's reset returned, the prompt's {len(self.prompt)} "
                f"tokens fill the model's context of {self.tokenizer.context}"
            )

    def add_turn(self, turn: Completion) -> None:
        total_entropy = self.entropy * sum(self.sampled) + turn.entropy * sum(turn.sampled)
        self.ids += turn.ids
        self.logprobs += turn.logprobs
        self.sampled += turn.sampled
        self.entropy = total_entropy / sum(self.sampled)
        self.tool_calls += turn.tool_calls
        self.finished &= turn.finished
        self.text += turn.text
        self.last_turn = turn.text
        self.messages.append(said("assistant", turn.text))
        self.turns += 1

    def actions(self) -> list[Callable[[], Any]]:
        """What the latest turn asks of the environment."""
        if self.environment.is_plain:
            return [partial(self.instance.step, self.last_turn)]
        parse = getattr(self.instance, "parse_tool_calls", self.environment.parse_calls)
        [parsed] = call_all([partial(parse, self.last_turn)])
        parsed = [parsed] if isinstance(parsed, BaseException) else parsed or []
        self.calls = list(map(as_call, parsed))
        if self.calls:
            turn = self.messages[-1]
            turn["content"] = CALL.sub("", self.last_turn).strip()
            turn["tool_calls"] = [{"type": "function", "function": call} for call in self.calls]
        return [partial(self.use_tool, **call) for call in self.calls]

    def use_tool(self, name: str, arguments: dict[str, Any], mistake: str = "") -> Any:
        if mistake or name not in self.environment.tools:
            raise ValueError(mistake or f"Tool {name} not found.")
        return getattr(self.instance, name)(**arguments)

    def observe(self, results: list[Any]) -> bool:
        """Append the results of `actions`. Returns whether the episode goes on."""
        replies = []
        if self.environment.is_plain and (text := self.checked("step", results[0])) is not None:
            replies.append(said("user", text))
        for call, result in zip(self.calls, results, strict=False):
            # A tool's error is no reason to stop: the model reads it, in the words that TRL uses.
            if isinstance(result, BaseException):
                result = {"error": as_text(result)}
            text = as_text(result)
            replies.append(said("tool", text) | {"name": call["name"]})
            self.tool_calls.append((call["name"], str(call["arguments"]), text))
        if not replies or self.turns == self.environment.max_turns:
            return False

        tokenizer = self.tokenizer
        ids = tokenizer.encode(self.text_between(tokenizer.as_text(replies)))
        if self.ids[-1] not in tokenizer.eos_ids:  # the cap cut the turn: close it ourselves
            end = tokenizer.eos if isinstance(self.opening, str) else tokenizer.turn_end
            ids = tokenizer.encode(end) + ids
        if len(ids) >= self.room():  # the model could not answer
            self.finished = False
            return False
        self.messages += replies
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.sampled += [False] * len(ids)
        self.text += "".join(f"\n[{reply['role']}] {reply['content']}\n" for reply in replies)
        return True

    def text_between(self, replies: Messages) -> str:
        """What the template writes between the end token of the model's turn and its next turn.

        Some templates render a turn differently once another follows it, so the texts before and
        after cannot simply be compared. We render a marked stand-in, and take what follows it.
        """
        if isinstance(self.opening, str):  # no template: the replies follow as they are
            return "\n".join(reply["content"] for reply in replies)

        stand_in = said("assistant", MARK)
        for n, call in enumerate(self.calls):  # some templates pair calls and results by an id
            replies[n]["tool_call_id"] = f"call{n:05d}"
            function = {"name": self.tokenizer.as_text(call["name"]), "arguments": {"mark": MARK}}
            entry = {"type": "function", "function": function, "id": f"call{n:05d}"}
            stand_in.setdefault("tool_calls", []).append(entry)
        opening, _ = split_reply_start(self.opening)
        text = self.rendered([*opening, stand_in, *replies]).partition(MARK)[2]
        end = self.tokenizer.stops.search(text)
        return text[end.end() :] if end and self.tokenizer.template else text
