"""A char LSTM behind the transformer's interface. Its state is (h, c), whatever the length of the prompt."""

from typing import Any

from torch import Tensor, nn

from models.prefix import LM

State = tuple[Tensor, Tensor]  # (layers, B, D) each


class LSTM(LM):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.vocab_size = config, config["vocab_size"]
        width = config["hidden_size"]
        self.embed_tokens = nn.Embedding(self.vocab_size, width // 2)
        # With no biases, a zero input leaves a zero state at zero. That is all it takes to ignore left padding.
        self.lstm = nn.LSTM(
            width // 2, width, config["num_hidden_layers"], bias=False, batch_first=True
        )
        self.out_proj = nn.Linear(width, width)
        self.lm_head = nn.Linear(width, self.vocab_size)

    def forward(
        self, ids: Tensor, mask: Tensor | None = None, state: State | None = None
    ) -> tuple[Tensor, State]:
        x = self.embed_tokens(ids)
        return self.lstm(x if mask is None else x * mask[..., None], state)

    def select(self, state: State, rows: Tensor, room: int = 0) -> State:
        return state[0].index_select(1, rows), state[1].index_select(1, rows)

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(nn.functional.gelu(self.out_proj(hidden)))

    def cache_bytes_a_token(self) -> int:
        return 0
