"""A checkpoint's chat template: messages in, text out. transformers runs it in jinja's sandbox.

Templates disagree on the form of a message, so each is given the form that it wants. Some print
the date. They are told that it is `today`, so that a run which is resumed tomorrow sees the prompts
that it saw today.
"""

import functools
import json
import re
from datetime import datetime
from typing import Any

from .chat import Arguments, Message, Messages, reasoning_field, said
from .messages import first_line, require

# Unicode leaves this character unassigned, so no real text has it. To learn where a template puts
# a message, we give it the MARK as the text, and look for that afterwards.
MARK = "\ufdd0"
MARKED_CHAT = [said("user", MARK), said("assistant", MARK)] * 2
DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")  # as a template asks for it


class ChatTemplate:
    def __init__(self, hf: Any, today: str = "") -> None:
        """`hf` is a tokenizer of transformers."""
        self.hf = hf
        self.now = datetime.fromisoformat(today) if today else datetime.now()

        # The templates of some vision-language models want a message's content as a list of parts.
        self.wants_parts = False
        if hf.chat_template and not self.writes_every_message():
            self.wants_parts = True
            if not self.writes_every_message():  # so that was not the trouble
                self.wants_parts = False

    def writes_every_message(self) -> bool:
        try:
            return self.render(MARKED_CHAT, False, {}).count(MARK) == len(MARKED_CHAT)
        except ValueError:
            return False

    def render(self, messages: Messages, open_reply: bool, arguments: Arguments) -> str:
        """Raises ValueError, to which the caller can add the row that it failed on."""
        source = self.dated(self.hf.get_chat_template(tools=arguments.get("tools")))
        options = arguments | {"add_generation_prompt": open_reply, "tokenize": False}
        errors = []
        # Most templates want the arguments of a tool call as a mapping. DeepSeek's want JSON text.
        for as_json in (False, True):
            try:
                spelled = [self.in_wanted_form(message, as_json) for message in messages]
                return self.hf.apply_chat_template(spelled, chat_template=source, **options)
            except Exception as error:
                errors.append(error)
        raise ValueError(f"the model's chat template failed: {first_line(errors[0])}")

    @functools.cached_property
    def bare(self) -> Any:
        """The template as a function, without transformers' copies and checks of its input."""
        utils = require("transformers.utils.chat_template_utils", "hf")
        template = utils._compile_jinja_template(self.dated(self.hf.get_chat_template()))
        template.globals = dict(template.globals)  # each call copies them, slowly from a ChainMap
        return functools.partial(template.render, **self.hf.special_tokens_map, tools=None)

    def dated(self, source: str) -> str:
        return DATE.sub(lambda call: repr(self.now.strftime(call[2])), source)

    def in_wanted_form(self, message: Message, arguments_as_json: bool) -> Message:
        message = dict(message)
        thought = reasoning_field(message)
        if thought is not None:  # templates look for either name
            message = {"thinking": thought, **message, "reasoning_content": thought}
        if self.wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if arguments_as_json and "tool_calls" in message:
            message["tool_calls"] = json.loads(json.dumps(message["tool_calls"]))  # a deep copy
            for call in message["tool_calls"]:
                function = call["function"]
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message
