"""Rewards for text and for audio. Name only the arguments that you need."""


def short_and_right(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    """1 if the reply has the `answer` column in it, less a little for each character."""
    return [
        (gold.lower() in text.lower()) - len(text) / 200
        for text, gold in zip(completions, answer, strict=True)
    ]


def quiet_ending(waveforms, sample_rate: int) -> list[float]:
    """The less sound in the last second, the better. `waveforms` is a (clips, samples) tensor."""
    return (-waveforms[:, -sample_rate:].std(dim=1) * 10).tolist()
