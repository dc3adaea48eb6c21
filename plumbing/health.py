"""Is the run going well? Warnings while it trains, and the signs that it must end.

docs/metrics.md is the manual.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from plainloop.common import Record, judging_metric, score_of, sign_of
from plainloop.models.messages import warn

MOST_SKIPPED = 10  # steps in a row whose gradient is not finite
MOST_SKIPPED_AT_THE_END = 3  # the same, when no later step can recover
MOST_IDLE = 25  # steps without the run's first update
NEARLY_ALL = 0.9


class GroupKeys(Protocol):
    """The keys that may be to blame when a group's rewards are tied."""

    group_size: int
    max_new_tokens: int
    mask_truncated: bool


class Health:
    """Names trouble when it begins.

    All that it remembers lies in the run's `state`, so a resumed run says the same.
    """

    def __init__(
        self,
        state: Record,
        judged_by: Sequence[str],
        lr: float,
        folder: Path,
        groups: GroupKeys | None = None,
    ) -> None:
        self.state = state
        self.judged_by = judged_by
        self.lr = lr
        self.folder = folder
        self.groups = groups

    @property
    def seen(self) -> Any:
        return self.state.setdefault("health", {"said": [], "skipped": 0})

    def key_in(self, metrics: Record) -> str:
        return judging_metric(self.judged_by, metrics)

    def score(self, metrics: Record) -> float:
        return score_of(self.judged_by, metrics)

    def say_once(self, trouble: str, step: int, text: str) -> None:
        if trouble not in self.seen["said"]:
            self.seen["said"].append(trouble)
            warn(f"step {step}: {text}")

    # ----------------------------------------------------------------------------------------------
    # While it trains

    def watch_step(self, step: int, metrics: Record, samples: Sequence[Record]) -> None:
        """`metrics` has None for what is not finite."""
        seen = self.seen
        seen["skipped"] = seen["skipped"] + 1 if metrics["grad_norm"] is None else 0
        if self.groups and metrics.get("reward") is not None:
            self.watch_rewards(self.groups, step, metrics, samples)

        if (entropy := metrics.get("entropy")) is not None:
            first = seen.setdefault("first_entropy", entropy)
            if entropy < first / 10:
                fall = f"entropy has collapsed, from {first:.3f} to {entropy:.3f}"
                self.say_once("entropy", step, f"{fall}, so the model now explores little")

        key = self.key_in(metrics)
        if sign_of(key) < 0 and metrics[key] is not None:
            first = seen.setdefault("first_loss", metrics[key])
            seen["loss"] = 0.7 * seen.get("loss", first) + 0.3 * metrics[key]  # one batch is noisy
            if seen["loss"] > 1.25 * max(first, self.state.get("before", {}).get(key) or 0) + 0.5:
                rise = f"the training {key} is rising, from {first:.3f} to {metrics[key]:.3f}"
                self.say_once("rising", step, f"{rise}: lr={self.lr:g} is probably too high")

    def watch_rewards(
        self, keys: GroupKeys, step: int, metrics: Record, samples: Sequence[Record]
    ) -> None:
        """A tied group teaches nothing. It has six causes, each with its own cure."""
        reward = metrics["reward"]
        rewards = [one["reward"] for one in samples if one["reward"] is not None]
        rewards += self.seen.get("reward_range", [])
        lowest, highest = self.seen["reward_range"] = [min(rewards), max(rewards)]
        usual = self.seen.get("reward", reward)
        self.seen["reward"] = 0.9 * usual + 0.1 * reward

        is_capped = metrics["length_capped"] > NEARLY_ALL
        capped = f"nearly every completion hit max_new_tokens={keys.max_new_tokens}"
        if metrics["tied_groups"] <= NEARLY_ALL:
            if is_capped and keys.mask_truncated:
                self.say_once("capped", step, f"{capped}, and so is masked. Raise it")
            return
        if self.state["updates"] and usual - reward > (highest - lowest) / 3:
            self.seen["has_fallen"] = True
        elif reward >= usual:
            self.seen["has_fallen"] = self.seen.get("has_fallen") and reward < highest

        is_at_its_best = lowest < highest and reward == highest
        texts_per_group = metrics["distinct"] * keys.group_size
        if self.seen.get("has_fallen"):
            trouble = "fallen"
            cause = f"the reward has fallen from {usual:.3g}: the updates did harm. Lower lr"
        elif is_at_its_best and metrics.get("accuracy", 1) < 1 - NEARLY_ALL:
            trouble = "gamed"
            cause = "that is the best reward so far, yet the answers are wrong. Check the reward"
        elif metrics.get("accuracy", 0) > NEARLY_ALL or is_at_its_best:
            trouble = "solved"
            cause = "the model solves these prompts. To learn more it needs harder ones"
        elif keys.group_size > 1 and texts_per_group < 1.5:
            trouble = "alike"
            cause = "a prompt's completions are all the same text. Raise temperature"
        elif is_capped:
            trouble = "capped"
            cause = f"{capped}. Raise it if they need more, or else check the reward"
        else:
            trouble = "constant"
            cause = "the completions differ, but their rewards do not. Check the reward"
            if metrics.get("reward/answer") == 0:
                cause += (
                    ". `answer` pays only a stated answer: ask for \\boxed{}, or use last_number"
                )
        self.say_once(trouble, step, f"rewards are tied, at {reward:.3g} on average: {cause}")

    # ----------------------------------------------------------------------------------------------
    # How it ends

    def failure(self, step: int, is_over: bool) -> str:
        """Why the run must end without a result, or ""."""
        seen = self.seen
        advice = f"Start again with a lower lr than {self.lr:g}"
        most_skipped = MOST_SKIPPED
        if is_over and self.state["updates"]:
            steps_after_the_first = max(step - 1, 1)
            most_skipped = min(MOST_SKIPPED_AT_THE_END, steps_after_the_first)
        if seen["skipped"] >= most_skipped:
            count = seen["skipped"]
            return f"training diverged: {count} gradients in a row were not finite. {advice}"
        if not self.state["updates"] and (is_over or step % MOST_IDLE == 0):
            cause = "no gradient was finite" if seen["skipped"] else "there was never a signal"
            return f"{step} steps made no update: {cause}. Rewards that are all tied give none"

        # A held-out loss also rises when rows are learned by heart. The training loss then falls.
        if not is_over or seen.get("loss", 0) <= seen.get("first_loss", 0):
            return ""
        before, after, slack = seen["first_loss"], seen["loss"], 3
        if key := self.key_in(self.state.get("after", {})):
            before = self.state.get("before", {}).get(key)
            after, slack = self.state["after"][key], 1
        if sign_of(key or "loss") < 0 and before is not None:
            after = math.inf if after is None else after
            if after > 1.5 * before + slack:
                rise = f"the loss rose from {before:.3g} to {after:.3g}"
                return f"training diverged: {rise}. {advice}"
        return ""

    def best(self) -> str:
        """Where the best weights are, as a sentence to follow another."""
        state = self.state
        if "best_step" not in state:
            return ""
        folder = self.folder / "best"
        if not folder.exists():
            return " No evaluation beat the starting model, so there is no best/."
        place = f" The best weights, of step {state['best_step']}, are in {folder}"
        if self.score(state.get("before", {})) >= state["best_reward"]:
            return f"{place}: no evaluation beat the starting model."
        if state["best_step"] == state["step"]:
            return f"{place}. That was the last step, so more steps or epochs may do better."
        return f"{place}; weights=best reads them."
