"""The job of grpo.py: problems, perhaps an environment or tools, and perhaps vLLM servers."""

import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from plainloop.common import Reward
from plainloop.inputs.calls import Session
from plainloop.inputs.dataset import Data, Reader
from plainloop.inputs.environments import Environment, for_reset, own_rewards, score_episodes
from plainloop.inputs.rewards import TEXT_INPUTS
from plainloop.inputs.row import Dropped, Row
from plainloop.models.messages import UserError
from plainloop.plumbing.language import LanguageJob
from plainloop.plumbing.plugins import load_function


class ProblemJob(LanguageJob):
    def environment(self, name: str, max_new_tokens: int, max_turns: int) -> Environment | None:
        """The one that `name` stands for, or else the task's, if it has one."""
        factory = getattr(self.task, "ENVIRONMENT", None)
        if name:
            factory = load_function(name, "environment")
        return Environment(factory, self.encoder, max_new_tokens, max_turns) if factory else None

    def tools(self) -> Callable[[], Session] | None:
        """The task's functions that the model can call in the middle of a completion."""
        has_tools = getattr(self.task, "TOOLS", None)
        return partial(Session, self.task, self.tokenizer) if has_tools else None

    def read_problems(
        self, environment: Environment | None, with_gold: bool
    ) -> tuple[Data, Reward]:
        if environment and with_gold:
            raise UserError("inject_gold cannot be used with an environment: gold is a single turn")
        reward: Reward
        if environment:
            data = self.read_for(environment)
            default = "" if environment.has_own_reward else "answer"
            rewards = self.rewards(inputs=[*TEXT_INPUTS, "environments"], default=default)
            for row in data.examples:
                rewards.columns_read.update(for_reset(environment.example, row))
            if environment.has_own_reward and self.cfg.mode != "sample":
                rewards.add(type(environment.example).__name__, own_rewards)
            reward = partial(score_episodes, rewards)
        else:
            encode = self.encode_with_gold if with_gold else self.encoder.problem
            data = self.read(Reader(self.task, encode=encode, made_with=self.tokenizer.identity))
            reward = rewards = self.rewards()

        data.check_columns(
            rewards.columns_read | {"level"} | ({"completion"} if with_gold else set())
        )
        if with_gold and data.train and not any(row.replies for row in data.examples):
            raise data.train[0].error("inject_gold needs a completion column")
        self.show_first_row(data.train)
        return data, reward

    def read_for(self, environment: Environment) -> Data:
        """With no rows, the environment's `reset` makes up every problem."""
        empty_rows: list[Any] = [{}] * self.cfg.eval_size
        blank = SimpleNamespace(rows=lambda split: empty_rows, __file__="the environment")
        is_new = self.folder.has_job_defaults()  # a stored run keeps the split that it had
        reader = Reader(
            self.task if hasattr(self.task, "rows") else blank,
            environment.layout,
            self.encoder.problem,
            made_with=[self.tokenizer.identity, environment.identity, is_new],
            same=environment.problem if is_new else whole_row,
            varies=True,
        )
        return self.read(reader)

    def encode_with_gold(self, row: Row) -> None:
        """Give the row its `prompt_ids`, and its own completion as the one of `replies`."""
        encoder = self.encoder
        encoder.problem(row)
        if row.first("completion"):
            row.replies = [encoder.gold(row)]
            text = self.tokenizer.decode(row.replies[0])
            if any(marker in text for marker in getattr(self.task, "TOOLS", ())):
                row.faults.append("inject_gold would teach a tool's result. Teach calls by sft.py")
            if len(row.prompt_ids) + len(row.replies[0]) > self.tokenizer.context:
                raise Dropped(f"prompt and completion do not fit in {encoder.context}")


def whole_row(row: Row) -> str:
    return json.dumps([row["prompt"], row], sort_keys=True, default=str)


def level_of(row: Row) -> float:
    """For the curriculum."""
    return row.number("level", row["level"]) if row.first("level") else 0
