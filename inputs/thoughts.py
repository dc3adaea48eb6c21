"""A thought that the chat template opened, made whole for the rewards.

R1's template ends the prompt with <think>, so the model writes "Hmm.</think>Yes." A reward that
looks for <think>...</think> would never pay that. So it gets "<think>\\nHmm.</think>Yes."

A tag that the row's own prompt ends with is left there. Whoever wrote that prompt wrote the reward
for it, and such a reward often adds the tag itself.
"""

from typing import Any

from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.row import Row


def opened_by_template(row: Row) -> bool:
    if not row.thinking:
        return False
    own_end = as_messages(row["prompt"])[-1]["content"].rstrip()
    return not own_end.endswith(row.thought_tags[0])


def with_whole_thought(row: Row, reply: Any) -> Any:
    """`reply` is text, or a list of messages. The template opens each of the assistant's."""
    if not opened_by_template(row):
        return reply
    if isinstance(reply, str):
        return row.thought_start + reply
    messages = []
    for message in reply:
        if message["role"] == "assistant":
            message = message | {"content": row.thought_start + message["content"]}
        messages.append(message)
    return messages
