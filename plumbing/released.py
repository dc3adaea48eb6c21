"""What version 0.1 assumed without writing it down. Skip this file on a first reading.

Its run folders have no record of which files are ours, and a script copied from it does not declare
what kind each of its keys is. These tables stand in for both.
"""

import json
import re
from typing import Any

PATH_KEYS = {"model", "adapter", "weights", "task", "data", "eval_data", "test_data", "distance"}
FREE_KEYS = {"epochs", "sample_batch", "activation_checkpointing"}
SAMPLING_KEYS = {
    *("temperature", "top_p", "max_new_tokens", "guidance", "eval_data", "test_data", "eval_size"),
    *("eval_samples", "eval_euler_steps", "dtype", "rewards", "token_budget", "seed", "pool_size"),
    "system_prompt",
}

# All that it ever wrote into final/, export/ or base/.
RESULT_FILES = [
    *("config.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "controller.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "generation_config.json", "char_tokenizer.json"),
    "chat_template.jinja",
]


def recorded_value(value: Any) -> Any:
    """A key's value as its run.json has it: text that looked like a .py path lost its start."""
    return json.loads(re.sub(r'"[^"]*/([^"/]+\.py[:"])', r'"\1', json.dumps(value)))
