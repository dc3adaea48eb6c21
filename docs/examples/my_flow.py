"""A flow model from another library, behind the five names that the flow scripts use.

It needs the `diffusers` extra. The transformer is small and random, and the text encoder and the
decoder are stand-ins: put your own in their places.
"""

import torch
from diffusers import LongCatAudioDiTTransformer
from torch import Tensor, nn


class MyFlow(nn.Module):
    latent_shape = (20, 8)  # one clip's latent, with any number of dimensions
    sample_rate = 16000

    def __init__(self) -> None:
        super().__init__()
        self.dit = LongCatAudioDiTTransformer(
            dit_dim=32, dit_depth=2, dit_heads=2, dit_text_dim=16, latent_dim=8
        )
        # Its last layers start at zero, which would leave an adapter no gradient.
        for p in self.dit.parameters():
            if p.dim() == 2 and not p.any():
                nn.init.normal_(p, std=0.1)
        # What is frozen here is neither trained nor adapted.
        self.text_encoder = nn.Embedding(256, 16).requires_grad_(False)
        self.vocoder = nn.Linear(8, 1600).requires_grad_(False)

    def encode_text(self, prompts: list[str]) -> dict[str, Tensor]:
        """Return anything that `velocity` understands. The prompt "" asks for no condition."""
        ids = torch.tensor([list(f" {p}".encode()[:32].ljust(32, b"\0")) for p in prompts])
        ids = ids.to(self.text_encoder.weight.device)
        return {"encoder_hidden_states": self.text_encoder(ids), "encoder_attention_mask": ids > 0}

    def velocity(self, x: Tensor, t: Tensor, condition: dict[str, Tensor]) -> Tensor:
        """For us t = 1 is noise, and the velocity is noise - clip."""
        # This model always reads a clip whose voice it is to copy. Zeros mean that there is none.
        no_voice = torch.zeros_like(x)
        # Its time runs the other way, so it gets 1 - t and its answer changes sign.
        return -self.dit(x, timestep=1 - t, latent_cond=no_voice, **condition).sample

    def decode(self, latents: Tensor) -> Tensor:
        """To (clips, samples) or (clips, channels, samples). Undo any scaling of the latents."""
        return torch.tanh(0.1 * self.vocoder(latents)).flatten(1)


def build() -> MyFlow:
    return MyFlow()
