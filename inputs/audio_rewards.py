"""What a learned audio reward needs: clips at its own sample rate, and its pretrained model.

Shapes: B clips.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.models import cpu
from plainloop.plumbing.messages import UserError, first_line, require


def mono(waveforms: Tensor) -> Tensor:
    """(B, samples) or (B, channels, samples) -> (B, samples)."""
    return waveforms if waveforms.dim() == 2 else waveforms.mean(dim=1)


def resample(waveforms: Tensor, from_rate: int, to_rate: int) -> Tensor:
    """The same sound at another sample rate: (..., samples) -> (..., more or fewer samples).

    Keep the frequencies that both rates can hold, and make a waveform of those. Picking or
    interpolating samples would fold high frequencies down into false low ones.
    """
    if from_rate == to_rate:
        return waveforms
    samples = waveforms.size(-1)
    # The Fourier transform joins a clip's end to its start, so put silence between them. A whole
    # number of seconds is a whole number of samples at both rates.
    seconds = samples // from_rate + 2
    padded = F.pad(waveforms, (0, seconds * from_rate - samples))
    spectrum = torch.fft.rfft(padded, norm="forward")
    resampled = torch.fft.irfft(spectrum, n=seconds * to_rate, norm="forward")
    return resampled[..., : round(samples * to_rate / from_rate)]


def load_listener(name: str, model_class: str) -> tuple[Any, Any]:
    """A frozen model of transformers and its processor, from a folder or the hub."""
    transformers = require("transformers", "hf", f"listening with {name}")
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoProcessor.from_pretrained(source)
        model = getattr(transformers, model_class).from_pretrained(
            source, dtype=torch.float32, use_safetensors=True
        )
    except Exception as error:
        raise UserError(f"{name} did not load as a {model_class}: {first_line(error)}") from error
    cpu.speed_up(model)
    # If the run uses a GPU, "cuda" is this rank's own.
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    return model.eval().requires_grad_(False).to(device), processor
