import gc
import itertools
import os

# The tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
# With torch and transformers loaded, each full collection has millions of objects to walk.
gc.set_threshold(100_000)

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import SMOL, randomise  # noqa: E402

from plainloop.inputs import dataset, sft_examples  # noqa: E402
from plainloop.models import hub  # noqa: E402
from plainloop.models.messages import UserError  # noqa: E402

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
ARCHITECTURES = {
    "llama": (
        "llama",
        {
            "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
            "tie_word_embeddings": True,
        },
    ),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "head_dim": 16},
    ),
    "llama_biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "hidden_size": 256, "intermediate_size": 256},
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
    "linear_rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ),
    "moe": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PLAINLOOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    """No test's random tensors depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def few_rows(monkeypatch):
    """A task has thousands of rows, and encoding them would take longer than a small run does."""
    read = dataset.Data.read
    monkeypatch.setattr(dataset.Data, "read", lambda *args: itertools.islice(read(*args), 60))
    monkeypatch.setattr(sft_examples, "DEMONSTRATIONS", 200)


def downloaded(name):
    try:
        return hub.find(name, also=hub.WEIGHT_FILES)
    except UserError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs a download: {error}")


@pytest.fixture(scope="session")
def smol():
    return downloaded(SMOL)


@pytest.fixture(scope="session")
def distilgpt2():
    return downloaded("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def recognisers():
    return [downloaded(name) for name in ("openai/whisper-tiny", "facebook/wav2vec2-base-960h")]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) -> a small random model that transformers wrote, with a BPE tokenizer."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet, special = (
        tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        ["<|end|>", "<|bos|>", "<|start|>", "<|eot|>"],
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet
    )
    backend.train_from_iterator(
        ["the cat sat on the mat and the user said hello to the assistant\n"] * 9, trainer
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|bos|> $A", special_tokens=[("<|bos|>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=TEMPLATE,
    )
    root = tmp_path_factory.mktemp("checkpoints")

    def make(name):
        if not (root / name).exists():
            kind, extra = ARCHITECTURES[name]
            sizes = {
                "hidden_size": 32,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "max_position_embeddings": 128,
            }
            sizes |= {"num_key_value_heads": 2, "intermediate_size": 48} if kind != "gpt2" else {}
            tokens = {
                "vocab_size": len(tokenizer),
                "eos_token_id": [0, 3] if kind != "gpt2" else 0,
                "bos_token_id": 1,
            }
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, **sizes | tokens | extra)
            model = randomise(
                transformers.AutoModelForCausalLM.from_config(config)
            )  # norms and biases too
            model.save_pretrained(root / name, max_shard_size="40KB" if name != "llama" else "1GB")
            tokenizer.save_pretrained(root / name)
        return root / name

    return make
