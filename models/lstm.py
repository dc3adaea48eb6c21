"""A char LSTM behind the transformer's interface.

Its state is a pair of vectors (h, c) for each layer, whatever the length of the prompt. So it has
no cache to grow, and must squeeze all that it has read into those.

Shapes: B rows, T tokens, D hidden width.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from models.padded import Padded

State = tuple[Tensor, Tensor]  # h and c, (layers, B, D) each


class LSTM(Padded):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config["vocab_size"]
        width = config["hidden_size"]
        depth = config["num_hidden_layers"]
        self.embed_tokens = nn.Embedding(self.vocab_size, width // 2)
        self.lstm = nn.LSTM(width // 2, width, depth, bias=False, batch_first=True)
        self.out_proj = nn.Linear(width, width)
        self.lm_head = nn.Linear(width, self.vocab_size)

    def read_whole(self, ids: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.embed_tokens(ids))
        return hidden

    def read_on(self, ids: Tensor, mask: Tensor, state: State | None) -> tuple[Tensor, State]:
        # The LSTM has no biases, so a zero input leaves a zero state at zero. That is all it takes
        # to ignore the padding left of a prompt.
        x = self.embed_tokens(ids) * mask[:, -ids.size(1) :, None]  # (B, T, D / 2)
        hidden, state = self.lstm(x, state)
        return hidden[:, -1], state

    def select(self, state: State, rows: Tensor) -> State:
        h, c = state
        return h.index_select(1, rows), c.index_select(1, rows)

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(F.gelu(self.out_proj(hidden)))
