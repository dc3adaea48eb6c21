"""Rewards for docs/tool_calls.md. A row's `answer` is its own call, as JSON."""

import json


def first_json(text):
    """The object that begins at the text's first brace, with or without tags around it."""
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except ValueError:
        return {}


def right_call(texts, answer, log_metric):
    """1 for the right tool with exactly the right arguments."""
    pairs = [(first_json(text), json.loads(call)) for text, call in zip(texts, answer, strict=True)]
    log_metric("right_tool", [made.get("name") == wanted["name"] for made, wanted in pairs])
    return [float(made == wanted) for made, wanted in pairs]
