"""Environments for grpo.py: a class with state, which the model acts on over several turns.

A reader can skip this file; docs/environments.md says how to write such a class. Each rollout gets
an instance of its own. All episodes of a batch sample their first turn together, then those that
go on sample their second, and so on.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from models.sampler import Completion
from models.tokenizer import Tokenizer
from plumbing.event_loop import Failure, attempt, settle
from plumbing.messages import UserError, say, warn
from plumbing.plugins import blame, load_function
from tasks.kit import prompts, tool_calls
from tasks.kit.episodes import Episode
from tasks.kit.files import Row
from tasks.kit.layouts import find_prompt
from tasks.kit.problems import Problem
from tasks.kit.rewards import TEXT_INPUTS, Rewards

# (prompts, a generator for each, the length cap) -> completions
Generate = Callable[[list[list[int]], list[np.random.Generator], int], list[Completion]]


def environment_of(cfg: Any, task: Any) -> "Environment | None":
    """The one that the `environment` key names, or else the task's ENVIRONMENT, if it has one."""
    if cfg.mode == "export":
        return None
    if cfg.environment:
        return Environment(cfg, load_function(cfg.environment, "environment"))
    if hasattr(task, "ENVIRONMENT"):
        return Environment(cfg, task.ENVIRONMENT)
    return None


def takes_plain_turns(instance: Any) -> bool:
    """`step(text)` means plain turns. But a class for TRL may have a tool that is named `step`."""
    if not hasattr(instance, "step"):
        return False
    documented_as_a_tool = "Args:" in (instance.step.__doc__ or "")
    return "text" in inspect.signature(instance.step).parameters or not documented_as_a_tool


def environment_row(row: Row) -> Row:
    """A row may have no prompt, if the environment's `reset` gives one."""
    if not find_prompt(row):
        row["prompt"] = [{"role": "user", "content": ""}]
    return prompts.prompt_row(row)


class Environment:
    def __init__(self, cfg: Any, factory: Callable[[], Any]) -> None:
        self.cfg = cfg
        self.factory = factory
        if cfg.inject_gold:
            raise UserError("inject_gold cannot be used with an environment: gold is a single turn")

        self.example = self.new_instance()  # only to look at; it never plays
        if not callable(getattr(self.example, "reset", None)):
            raise UserError("environment: the class needs a method reset(self, **row)")
        self.tools: list[str] | None = None
        self.schemas: list[dict[str, Any]] = []
        if takes_plain_turns(self.example):
            say("the environment takes plain turns, through step()")
        else:
            self.tools = tool_calls.tool_names(type(self.example))
            self.schemas = tool_calls.describe_tools(self.example)
            say(f"the environment's tools are: {', '.join(self.tools) or 'none'}")

    def new_instance(self, row: Row | None = None) -> Any:
        instance = attempt(self.factory)
        if isinstance(instance, Failure):
            message = f"making the environment, with no arguments, raised {blame(instance.error)}"
            raise row.error(message) if row else UserError(message)
        return instance

    def load_rows(self, task: Any) -> tuple[list[Row], list[Row]]:
        """(training rows, held-out rows). With no rows at all, `reset` makes up every problem."""
        if not self.cfg.data and not hasattr(task, "rows"):
            blank: list[dict[str, Any]] = [{}] * self.cfg.eval_size
            task = SimpleNamespace(rows=lambda split: blank, __file__="the environment")
        train, held_out = prompts.load_rows(self.cfg, task, environment_row, whole_rows=True)
        for row in train + held_out:
            if self.schemas:  # the template shows these to the model
                row["tools"] = self.schemas
        return train, held_out

    def columns_read(self, rows: Sequence[Row]) -> set[str]:
        parameters = inspect.signature(self.example.reset).parameters
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return {name for row in rows for name in row}
        return {name.lower() for name in parameters}

    def rewards(self, task: Any, rows: Sequence[Row]) -> Rewards:
        scores_itself = hasattr(self.example, "get_reward")
        inputs = (*TEXT_INPUTS, "environments")
        rewards = EpisodeRewards(self.cfg, task, rows, inputs, "" if scores_itself else "answer")
        if scores_itself:
            rewards.add(type(self.example).__name__, own_rewards)
        return rewards

    def play(
        self,
        tokenizer: Tokenizer,
        problems: Sequence[Problem],
        rngs: Sequence[np.random.Generator],
        generate: Generate,
    ) -> list[Completion]:
        """A whole episode for each problem."""
        episodes = [self.new_episode(tokenizer, problem.row) for problem in problems]
        observations = settle([episode.reset() for episode in episodes])
        for episode, observation in zip(episodes, observations, strict=True):
            episode.begin(observation)
        self.check_tools_are_shown(tokenizer, episodes[0])

        playing = list(zip(episodes, rngs, strict=True))
        while playing:
            self.sample_turn(playing, generate)
            attempts = [episode.act() for episode, _ in playing]
            results = iter(settle([one for started in attempts for one in started]))
            for (episode, _), started in zip(playing, attempts, strict=True):
                episode.observe(list(islice(results, len(started))), self.cfg.max_turns)
            playing = [(episode, rng) for episode, rng in playing if not episode.over]
        return list(episodes)

    def new_episode(self, tokenizer: Tokenizer, row: Row) -> Episode:
        opening = prompts.prepared(row, tokenizer, self.cfg)
        arguments = prompts.template_arguments(row, self.cfg)
        return Episode(self.new_instance(row), row, opening, tokenizer, arguments, self.tools)

    def sample_turn(
        self, playing: list[tuple[Episode, np.random.Generator]], generate: Generate
    ) -> None:
        """The model reads each episode so far in one pass, and writes its next turn."""
        by_cap = defaultdict(list)  # all have the same cap, but for those near the context's end
        for episode, rng in playing:
            # A turn has a generator of its own: how many numbers it uses depends on the batch.
            turn_rng = np.random.default_rng(rng.integers(2**63))
            by_cap[min(self.cfg.max_new_tokens, episode.room())].append((episode, turn_rng))

        for cap, batch in by_cap.items():
            so_far = [[*episode.prompt, *episode.ids] for episode, _ in batch]
            turns = generate(so_far, [rng for _, rng in batch], cap)
            for (episode, _), turn in zip(batch, turns, strict=True):
                episode.add_turn(turn)

    def check_tools_are_shown(self, tokenizer: Tokenizer, episode: Episode) -> None:
        """Some templates, such as SmolLM2's, ignore their `tools` argument. Say so once."""
        if getattr(self, "checked", False):
            return
        self.checked = True
        prompt = tokenizer.decode(episode.prompt, keep_special=True)
        if missing := [name for name in self.tools or [] if name not in prompt]:
            warn(
                f"the model's prompt does not mention the tool {missing[0]}. Use a chat template "
                "that shows tools, or describe them and the <tool_call> form in system_prompt"
            )


def own_rewards(environments: list[Any]) -> list[Any]:
    """The reward part that `get_reward` gives."""
    results = settle([attempt(instance.get_reward) for instance in environments])
    for result in results:
        if isinstance(result, Failure):
            raise result.error  # `Rewards` finds the row, and names it
    return results


class EpisodeRewards(Rewards):
    """Rewards that are also handed the instances, and each episode as TRL would hand it."""

    def score_text(
        self,
        rows: Sequence[Row],
        replies: Sequence[Completion],
        step: int = 0,
        groups: Sequence[int] | None = None,
        **lists: Any,
    ) -> list[dict[str, Any]]:
        episodes = [reply for reply in replies if isinstance(reply, Episode)]
        lists["environments"] = [episode.instance for episode in episodes]
        lists["texts"] = [episode.last_turn for episode in episodes]
        lists["completions"] = [self.as_asked(episode) for episode in episodes]
        scores = super().score_text(rows, replies, step, groups, **lists)
        for score, episode in zip(scores, episodes, strict=True):
            score["turns"] = episode.turns
        return scores

    def as_asked(self, episode: Episode) -> Any:
        """A prompt of messages gets all that followed it. Plain text gets the last turn."""
        return episode.messages if self.wants_messages(episode.row) else episode.last_turn
