"""One rollout in an environment, turn by turn. A reader can skip this file.

An episode is one long completion, in which only the model's own tokens are taught:

    prompt | turn 1, end | what the template writes next | turn 2, end | ...
             '- taught -'  '---------- masked ----------'  '- taught -'

Sampled ids are kept as they were sampled. Encoding their text again could give other ids, and the
loss would then score something that the model never wrote.
"""

import copy
import inspect
from typing import Any

from models.sampler import Completion
from models.tokenizer import Messages, Tokenizer
from plumbing.event_loop import Failure, attempt
from plumbing.plugins import blame
from tasks.kit import tool_calls
from tasks.kit.files import Row
from tasks.kit.tool_calls import Call
from tasks.kit.tools import as_text

MARK = "QQturnQQ"  # stands in for a turn of the model's, to find what the template writes after it


class Episode(Completion):
    """A Completion that grows. Its `text` is the whole exchange, and `last_turn` the answer."""

    def __init__(
        self,
        instance: Any,
        row: Row,
        opening: str | Messages,
        tokenizer: Tokenizer,
        template_arguments: dict[str, Any],
        tools: list[str] | None,
    ) -> None:
        super().__init__(ids=[], logprobs=[], sampled=[], text="", finished=True)
        self.instance = instance
        self.row = row
        self.opening = opening  # the prompt: plain text, or messages for the chat template
        self.tokenizer = tokenizer
        self.template_arguments = template_arguments
        self.tools = tools  # their names; None for plain turns
        self.messages: Messages = []  # all that follows the opening
        self.calls: list[Call] = []  # those of the latest turn
        self.last_turn = ""
        self.turns = 0
        self.over = False

    def checked(self, method: str, result: Any) -> Any:
        """A failure of the environment itself ends the run, with the row that it failed on."""
        if isinstance(result, Failure):
            raise self.row.error(f"the environment's {method} raised {blame(result.error)}")
        return result

    def room(self) -> int:
        """How many more tokens fit in the model's context."""
        return self.tokenizer.context - len(self.prompt) - len(self.ids)

    def reset(self) -> Any:
        """Hand the row's columns to `reset`: all of them, or those that it names."""
        columns = dict(self.row) | {written: self.row[name] for written, name in self.row.spelled}
        parameters = inspect.signature(self.instance.reset).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            columns = {name: value for name, value in columns.items() if name in parameters}
        return attempt(self.instance.reset, **copy.deepcopy(columns))

    def begin(self, result: Any) -> None:
        """Make the prompt. What `reset` returned goes at the end of its last user message."""
        observation = self.checked("reset", result)
        if not isinstance(observation, str | None):
            kind = type(observation).__name__
            raise self.row.error(f"the environment's reset must return text or None, not a {kind}")
        if observation and isinstance(self.opening, str):
            self.opening += as_text(observation)
        elif observation and isinstance(self.opening, list):
            self.opening = copy.deepcopy(self.opening)
            users = [message for message in self.opening if message["role"] == "user"]
            (users or self.opening)[-1]["content"] += as_text(observation)

        try:
            self.prompt = self.tokenizer.encode_prompt(self.opening, **self.template_arguments)
        except ValueError as error:
            raise self.row.error(str(error)) from None
        if not self.prompt:
            raise self.row.error("the row has no prompt, and the environment's reset returned none")
        if self.room() < 1:
            raise self.row.error(
                f"with what the environment's reset returned, the prompt's {len(self.prompt)} "
                f"tokens fill the model's context of {self.tokenizer.context}"
            )

    def add_turn(self, turn: Completion) -> None:
        own_before = sum(self.sampled)
        own_now = sum(turn.sampled)
        total_entropy = self.entropy * own_before + turn.entropy * own_now
        self.entropy = total_entropy / (own_before + own_now)
        self.ids += turn.ids
        self.logprobs += turn.logprobs
        self.sampled += turn.sampled
        self.tool_calls += turn.tool_calls
        self.finished = self.finished and turn.finished
        self.text += turn.text
        self.last_turn = turn.text
        self.turns += 1

    def act(self) -> list[Any]:
        """Hand the latest turn to the environment. Returns an attempt for each thing it started."""
        message: dict[str, Any] = {"role": "assistant", "content": self.last_turn}
        self.messages.append(message)
        if self.tools is None:
            return [attempt(self.instance.step, self.last_turn)]

        self.calls = self.parse(self.last_turn)
        if self.calls:
            message["content"] = tool_calls.without_calls(self.last_turn)
            message["tool_calls"] = [call.in_message() for call in self.calls]
        attempts = []
        for call in self.calls:
            if call.mistake:
                attempts.append(Failure(ValueError(call.mistake)))
            elif call.name not in self.tools:
                attempts.append(Failure(ValueError(f"Tool {call.name} not found.")))
            else:
                attempts.append(attempt(getattr(self.instance, call.name), **call.arguments))
        return attempts

    def parse(self, text: str) -> list[Call]:
        if not hasattr(self.instance, "parse_tool_calls"):
            return tool_calls.parse_calls(text)
        parsed = attempt(self.instance.parse_tool_calls, text)
        if isinstance(parsed, Failure):  # most likely the model's mistake, so it reads about it
            return [Call("unknown", mistake=str(parsed))]
        return [tool_calls.as_call(call) for call in parsed or []]

    def observe(self, results: list[Any], max_turns: int) -> None:
        """Take the results of `act`, and either append them or end the episode."""
        replies = self.user_turn(results[0]) if self.tools is None else self.tool_turns(results)
        if not replies or self.turns == max_turns:
            self.over = True
            return

        ids = self.tokenizer.encode(self.text_between(replies))
        if self.ids[-1] not in self.tokenizer.eos_ids:  # the cap cut the turn: close it ourselves
            plain = isinstance(self.opening, str)
            end = self.tokenizer.eos if plain else self.tokenizer.turn_end
            ids = self.tokenizer.encode(end) + ids
        if len(ids) >= self.room():  # the model could not answer
            self.over = True
            self.finished = False
            return
        self.messages += replies
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.sampled += [False] * len(ids)
        self.text += "".join(f"\n[{reply['role']}] {reply['content']}\n" for reply in replies)

    def user_turn(self, result: Any) -> Messages:
        reply = self.checked("step", result)
        if not isinstance(reply, str | None):
            kind = type(reply).__name__
            raise self.row.error(f"the environment's step must return text or None, not a {kind}")
        return [] if reply is None else [{"role": "user", "content": as_text(reply)}]

    def tool_turns(self, results: list[Any]) -> Messages:
        """A tool's error is no reason to stop: the model reads it, in the words that TRL uses."""
        replies = []
        for call, result in zip(self.calls, results, strict=True):
            failed = isinstance(result, Failure)
            content = as_text({"error": str(result)} if failed else result)
            replies.append({"role": "tool", "name": as_text(call.name), "content": content})
            self.tool_calls.append((call.name, str(call.arguments), content))
        return replies

    def text_between(self, replies: Messages) -> str:
        """What the template writes between the end token of the model's turn and its next turn.

        Some templates render a turn differently once another follows it, so the texts before and
        after cannot simply be compared. We render a marked stand-in, and take what follows it.
        """
        if isinstance(self.opening, str):  # no template: the replies follow as they are
            return "\n".join(reply["content"] for reply in replies)

        stand_in: dict[str, Any] = {"role": "assistant", "content": MARK}
        replies = copy.deepcopy(replies)
        if self.tools is not None:
            stand_in["tool_calls"] = []
            for n, reply in enumerate(replies):  # some templates pair calls and results by an id
                reply["tool_call_id"] = f"call{n:05d}"
                call = Call(reply["name"], {"mark": MARK}).in_message()
                stand_in["tool_calls"].append(call | {"id": reply["tool_call_id"]})
        opening = self.opening[:-1] if self.opening[-1]["role"] == "assistant" else self.opening
        try:
            dialogue = [*opening, stand_in, *replies]
            text = self.tokenizer.render(dialogue, True, **self.template_arguments)
        except ValueError as error:
            raise self.row.error(str(error)) from None

        text = text.partition(MARK)[2]
        ends = [self.tokenizer.decode([i], keep_special=True) for i in self.tokenizer.eos_ids]
        places = [(text.index(end), end) for end in ends if end in text]
        if self.tokenizer.template is None or not places:
            return text
        place, end = min(places)
        return text[place + len(end) :]
