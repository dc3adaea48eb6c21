"""Named, weighted reward parts. docs/rewards.md is the manual.

A part is called as TRL calls it: by keyword, with lists that have one entry for each sample. It
gets copies, so nothing that it does to them reaches the run.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor

from plainloop.common import Example
from plainloop.inputs.calls import call_all, wanted_by
from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.column_layouts import verls_answer
from plainloop.inputs.giveaways import check_given_away
from plainloop.inputs.row import Row
from plainloop.inputs.thoughts import opened_by_template, with_whole_thought
from plainloop.models.messages import UserError, nearest, say, warn
from plainloop.models.sampler import Completion
from plainloop.plumbing.plugins import blame, load_function
from plainloop.tasks import answers

Function = Callable[..., Any]
Record = dict[str, Any]  # one sample's scores

TEXT_INPUTS = "completions completion_ids texts finished tool_calls".split()
SHARED_INPUTS = "prompts rows trainer_state log_metric log_extra".split()
GOLDS_CHECKED = 1000  # about this many, evenly spaced, stand for a large file's
NO_ANSWER = "the answer is empty"
LARGEST_REWARD = 1e18  # its square must still fit in a float32


class RewardKeys(Protocol):
    rewards: dict[str, float]
    reward_messages: bool
    score_by_group: bool
    steps: int  # for trainer_state
    max_dropped: float  # the largest share of answers that nothing could match


class Rewards:
    """The parts that `rewards` names, checked against the rows before any model loads.

    Called with examples and their completions, it is a `common.Reward`.
    """

    def __init__(
        self,
        keys: RewardKeys,
        task: Any,
        data: Any,
        rows: Sequence[Row],  # one of each kind that is to be scored. With none, there are no parts
        inputs: Sequence[str] = TEXT_INPUTS,
        default: str = "answer",
        scores: Callable[[Row], bool] = bool,  # is this a row that needs scoring?
        load_classifier: Callable[[str], Function] | None = None,  # in a script that scores text
    ) -> None:
        self.keys = keys
        self.is_stored = data.keys.predates_row_rules  # such a run is scored as when it began
        rows = list(filter(scores, rows))
        # {the name that a reward may ask for: our column}. testCases is offered as well as lower.
        self.columns = {name: name for row in rows for name in row if name != "prompt"}
        for row in rows:
            self.columns |= row.spelled
        self.offered = {*self.columns, *inputs, *SHARED_INPUTS}
        # {label: (function, weight)}. A part whose weight is None is only measured.
        self.parts: dict[str, tuple[Function, float | None]] = {}
        self.columns_read: set[str] = set()
        if not rows:
            return

        known = answers.BUILT_IN | dict(inspect.getmembers(task, inspect.isfunction))
        usual = {default: 1.0} if default else {}
        weights = keys.rewards or getattr(task, "REWARDS", usual)
        for name, weight in weights.items():
            function = find_function(name, known, load_classifier)
            if "solution_str" in inspect.signature(function).parameters.keys() - self.offered:
                function = from_verl(function, rows[0])
                self.columns_read |= {"data_source", "extra_info"}
            self.add(name.rpartition(":")[2].rpartition("/")[2], function, weight)

        functions = [function for function, _ in self.parts.values()]
        for label, (function, _) in self.parts.items():
            if lacking := self.lacking(function):
                raise rows[0].error(
                    f"{label} needs the column {lacking[0]}. Add it, or name other `rewards`"
                )
        if functions and all(function in answers.BUILT_IN.values() for function in functions):
            data.drop(lambda row: "" if row.first("answer") or not scores(row) else NO_ANSWER)
        spaced = data.spaced(GOLDS_CHECKED)
        is_chosen = bool(keys.rewards or hasattr(task, "REWARDS") or self.is_stored)
        for source in dict.fromkeys(row.source for row in spaced):
            own = [row for row in spaced if row.source == source]
            answers.check_golds(own, functions, keys.max_dropped, is_chosen)
            if any(function in answers.BUILT_IN.values() for function in functions):
                check_given_away(own, 1 if self.is_stored else keys.max_dropped)
        if any(function not in answers.BUILT_IN.values() for function in functions):
            self.tell_of_thoughts(spaced)

        # Beside a reward of the user's own, our match would only log zeros that nobody asked for.
        if task or any(function in answers.BUILT_IN.values() for function in functions):
            known.setdefault("accuracy", answers.accuracy_for(functions))
        for name in ["accuracy", *getattr(task, "MEASURES", ())]:
            if name in known and not self.lacking(known[name]):
                self.parts[name] = (known[name], None)
        for function, _ in self.parts.values():
            asked_for = inspect.signature(function).parameters
            self.columns_read.update(asked_for, map(str.lower, asked_for))

    def add(self, name: str, function: Function, weight: float = 1.0) -> None:
        """One more part, logged as reward/name."""
        label = f"reward/{name}"
        if label in self.parts:
            label += f"_{len(self.parts)}"
        self.parts[label] = (function, weight)
        say(f"reward: {weight:g} x {name}")

    def tell_of_thoughts(self, rows: Sequence[Row]) -> None:
        """Built-in rewards know that a reply may begin inside a thought. The user's may not."""
        opened = [row for row in rows if row.thinking]
        as_written = [row for row in opened if self.is_stored or not opened_by_template(row)]
        if as_written:
            row = as_written[0]
            warn(
                f"{row.where}: the prompt ends with {row.thought_tags[0]}, so rewards get a reply "
                "without that tag. One that looks for a whole thought must add it"
            )
        elif opened:
            tag = opened[0].thought_tags[0]
            say(f"the chat template opens a thought, so rewards get {tag} before each reply")

    def lacking(self, function: Function) -> list[str]:
        """The arguments that the function needs, and that we cannot give it."""
        needed = []
        for name, p in inspect.signature(function).parameters.items():
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                needed.append(name)
        return [name for name in needed if self.offered.isdisjoint([name, name.lower()])]

    def __call__(
        self,
        examples: Sequence[Example],
        completions: Sequence[Completion],
        groups: Sequence[int],
        steps_done: int,
    ) -> list[Record]:
        rows: list[Any] = [example.columns for example in examples]
        return self.score_text(rows, completions, steps_done, groups)

    def score_audio(
        self,
        rows: Sequence[Row],
        waveforms: Tensor,
        groups: Sequence[int],
        steps_done: int,
        **shared: Any,
    ) -> list[Record]:
        """`score`, for the clips of a flow model."""
        return self.score(rows, steps_done, groups, {"waveforms": waveforms}, **shared)

    def score_text(
        self,
        rows: Sequence[Row],
        replies: Sequence[Completion],
        steps_done: int = 0,
        groups: Sequence[int] = (),
        **lists: Any,
    ) -> list[Record]:
        """`score`, for the completions of a language model."""
        texts = [reply.text for reply in replies]
        standard = {
            "completions": list(map(self.as_asked, rows, texts)),
            "completion_ids": [reply.ids for reply in replies],
            "texts": texts,
            "finished": [reply.finished for reply in replies],
            "tool_calls": [reply.tool_calls for reply in replies],
        }
        inputs = standard | lists
        if not self.is_stored:
            for name in ("completions", "texts"):
                inputs[name] = list(map(with_whole_thought, rows, inputs[name]))
        return self.score(rows, steps_done, groups, inputs)

    def as_asked(self, row: Row, text: str, messages: Any = None) -> Any:
        """TRL's rule: a prompt that is a list of messages gets its completion as one too."""
        if isinstance(row["prompt"], str) and not self.keys.reward_messages:
            return text
        return messages or as_messages(text, "assistant")

    def score(
        self,
        rows: Sequence[Row],
        steps_done: int,
        groups: Sequence[int],  # for each sample, the number of its group
        lists: dict[str, Any],  # inputs with an entry for each sample
        **shared: Any,  # inputs that are the same for all
    ) -> list[Record]:
        """For each row {"reward": the weighted sum, "reward/part": ...}. None is "not scored"."""
        if not self.parts or not rows:
            return [{} for _ in rows]
        records: list[Record] = [{"reward": None} for _ in rows]
        prompts = [row["prompt"] for row in rows]
        inputs = {name: [row.get(ours) for row in rows] for name, ours in self.columns.items()}
        inputs["rows"] = list(rows)
        inputs["prompts"] = (
            list(map(as_messages, prompts)) if self.keys.reward_messages else prompts
        )
        inputs |= lists
        state = SimpleNamespace(global_step=steps_done, max_steps=self.keys.steps)

        def call(label: str, span: slice) -> Any:
            function, _ = self.parts[label]
            offered: Record = {name: values[span] for name, values in inputs.items()}
            offered |= shared | loggers(records[span]) | {"trainer_state": state}
            for name in inspect.signature(function).parameters:  # it may ask for Answer
                if name.lower() in offered:
                    offered.setdefault(name, offered[name.lower()])
            wanted = wanted_by(function, offered)
            if function not in answers.BUILT_IN.values():  # ours change nothing; copying is slow
                wanted = {name: private(name, value) for name, value in wanted.items()}
            return function(**wanted)

        # A call gets all the samples, or with score_by_group one group.
        starts = [0]
        if self.keys.score_by_group:
            starts += [i for i in range(1, len(groups)) if groups[i] != groups[i - 1]]
        spans = itertools.starmap(slice, itertools.pairwise([*starts, len(rows)]))
        calls = list(itertools.product(self.parts, spans))
        results = call_all(functools.partial(call, *one) for one in calls)

        for (label, span), result in zip(calls, results, strict=True):
            if isinstance(result, BaseException):
                raise self.explain(label, result, rows, span, call)
            _, weight = self.parts[label]
            values = checked(label, result, rows[span])
            for record, value in zip(records[span], values, strict=True):
                record[label] = value
                if weight and value is not None:  # a part of weight 0 is only logged
                    record["reward"] = (record["reward"] or 0.0) + weight * value
        return records

    def explain(
        self, label: str, error: BaseException, rows: Sequence[Row], span: slice, call: Function
    ) -> UserError:
        """A part has raised. Try its samples one at a time, to name the row that it fails on."""
        row = rows[span.start]
        what = f"{label}, on the batch that starts here,"
        if not self.keys.score_by_group:
            for i in range(len(rows)):
                [alone] = call_all([functools.partial(call, label, slice(i, i + 1))])
                if isinstance(alone, BaseException):
                    row, what, error = rows[i], label, alone
                    break
        message = f"{what} raised {blame(error)}"
        # This is what completion[0]["content"] and its like raise, if the completion is plain text.
        if "string indices" in message or "'str' object has no attribute 'get'" in message:
            message += ". If it expects chat messages, set reward_messages=true"
        return row.error(message)


def find_function(
    name: str, known: dict[str, Function], load_classifier: Callable[[str], Function] | None
) -> Function:
    if name in known:
        return known[name]
    if ":" in name or name.endswith(".py"):
        return load_function(name, "rewards")
    if "/" in name and load_classifier:  # a hub id or a folder
        return load_classifier(name)
    raise UserError(
        f"rewards: {name} is not built in, the task's, a classifier, file.py:function or "
        f"package.module:function{nearest(name, known)}"
    )


def private(name: str, value: Any) -> Any:
    """A copy of an input."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, list) and name != "environments":  # those are the very ones that played
        # Entry by entry: a group's samples share a row, but each must get a copy of its own.
        return list(map(copy.deepcopy, value))
    return copy.copy(value)


def loggers(records: list[Record]) -> dict[str, Function]:
    """TRL's two ways for a reward to log more than its score."""

    def log_metric(name: str, value: Any) -> None:
        values = value if isinstance(value, list) else itertools.repeat(value)
        for record, own in zip(records, values, strict=False):
            record[name] = None if own is None else float(own)

    def log_extra(name: str, values: list[Any]) -> None:
        for record, value in zip(records, values, strict=False):
            record[name] = str(value)

    return {"log_metric": log_metric, "log_extra": log_extra}


def as_python(value: Any) -> Any:
    """An array or a scalar of numpy's or torch's, as a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def checked(label: str, result: Any, rows: Sequence[Row]) -> list[float | None]:
    values = as_python(result)
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        raise UserError(
            f"{label} returned {values!r:.40} for {len(rows)} samples; "
            "it must return a list with one each"
        )
    numbers = []
    for row, value in zip(rows, map(as_python, values), strict=True):
        # NaN is refused too. Read as "not scored", it would spare that sample a penalty.
        is_number = hasattr(value, "__float__") and abs(value) <= LARGEST_REWARD
        if value is not None and not is_number:
            raise row.error(f"{label} returned {value!r:.40}; it must be a finite number or None")
        numbers.append(None if value is None else float(value))
    return numbers


def from_verl(compute_score: Function, first: Row) -> Function:
    """A reward that was written for verl, in the form that takes a list of samples.

        def compute_score(data_source, solution_str, ground_truth, extra_info=None): ...

    It scores one reply. It returns a number, or a dict with that number under "score".
    """
    if "ground_truth" in inspect.signature(compute_score).parameters and "answer" not in first:
        raise first.error("the reward needs reward_model.ground_truth, or an answer column")

    def score_one(row: Row, text: str) -> Any:
        truth = verls_answer(row)
        offered = {
            "data_source": row.get("data_source"),
            "solution_str": text,
            "ground_truth": row.get("answer") if truth is None else truth,
            "extra_info": row.decoded("extra_info") or {},
        }
        return compute_score(**wanted_by(compute_score, offered))

    def reward(rows: list[Row], texts: list[str], log_metric: Any, log_extra: Any) -> list[Any]:
        calls = map(functools.partial, itertools.repeat(score_one), rows, texts)
        results = [one if isinstance(one, dict) else {"score": one} for one in all_succeed(calls)]
        for key in sorted(set().union(*results) - {"score"}):
            values = [result.get(key) for result in results]
            all_numbers = all(value is None or hasattr(value, "__float__") for value in values)
            (log_metric if all_numbers else log_extra)(f"score/{key}", values)
        return [result["score"] for result in results]

    return reward


def all_succeed(calls: Any) -> list[Any]:
    """`call_all`, inside a part. The first error is raised, for `Rewards` to find its row."""
    results = call_all(calls)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
