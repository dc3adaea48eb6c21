"""The tutorial's flawed reward. Do not copy it: a reply that is no time gets the top score."""

import re


def hours(text):
    """'16:45' is 16.75. A text that is no time is None."""
    match = re.fullmatch(r"([01]\d|2[0-3]):([0-5]\d)", text.strip())
    return int(match[1]) + int(match[2]) / 60 if match else None


def closeness(texts, answer):
    """Minus the error in hours, so that a near miss earns more than a wild guess."""
    rewards = []
    for reply, right in zip(map(hours, texts), map(hours, answer), strict=True):
        rewards.append(0.0 if reply is None else -abs(reply - right))
    return rewards
