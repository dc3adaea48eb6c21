"""Reward models that transformers or peft saved, and ours in their hands. They are the judges."""

import json

import families
import pytest
import torch
from helpers import call, data_of, logged, randomise, refusal, with_template, write_rows
from safetensors.torch import load_file
from test_rewards import score

import grpo
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models import loading
from plainloop.models.sampler import Completion

pytestmark = pytest.mark.slow

PROMPT = "the cat"
REPLIES = ["sat on the mat", "said no"]
CHATS = [
    [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": reply}]
    for reply in REPLIES
]
# As Llama 3's does, it ends a chat with the end token, so that it matters which token is padding.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SMALL = {"vocab_size": 304, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 3}
CONFIGS = families.FAMILIES | dict.fromkeys(["bert", "roberta", "deberta-v2"], SMALL)
CONFIGS["phi"] = families.BASE  # its language-model head has a bias


@pytest.fixture
def save(checkpoint, tmp_path):
    """save(family, ...) writes a random model and a tokenizer, and returns their folder."""
    import transformers

    def save(family, auto="SequenceClassification", pad=None, template=TEMPLATE, **keys):
        keys = json.loads(json.dumps(CONFIGS[family] | {"num_labels": 1} | keys))
        config = transformers.AutoConfig.for_model(family, **keys)
        model = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
        randomise(model).save_pretrained(tmp_path / "base")
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
        tokenizer.pad_token = pad
        tokenizer.padding_side = "left"
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return save


def opened(folder, **options):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(str(folder), **options)
    return model.eval(), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def logits(model, tokenizer):
    """Of each chat alone: (chats, labels)."""
    if tokenizer.chat_template:
        inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in CHATS]
    else:
        inputs = [tokenizer(PROMPT + reply, return_tensors="pt") for reply in REPLIES]
    return torch.cat([model(**one).logits for one in inputs])


def adapted(base, labels=1, task_type="SEQ_CLS", pad_token_id=3, vocabulary=0, **settings):
    """peft's adapter, as if trained: (its folder, peft's logits)."""
    from peft import LoraConfig, get_peft_model

    options = {"num_labels": labels, "pad_token_id": pad_token_id, "ignore_mismatched_sizes": True}
    model, tokenizer = opened(base, **options)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = LoraConfig(task_type=task_type, r=2, init_lora_weights=False, **settings)
    model = randomise(get_peft_model(model, config), only="modules_to_save").eval()
    model.save_pretrained(base.parent / "adapter")
    return base.parent / "adapter", logits(model, tokenizer)


def as_reward(name):
    return [record["reward"] for record in score([str(name)], REPLIES, {"prompt": PROMPT})]


def train(model, *words, row=None):
    """One step of reward_model.py. Returns the run's folder."""
    row = row or {"prompt": PROMPT, "chosen": REPLIES[0], "rejected": REPLIES[1]}
    data = write_rows(model.parent / "rows.jsonl", [row])
    words = [f"model={model}", f"data={data}", f"out_dir={model.parent}/run", *words]
    return call("reward_model", *words, "steps=1", "pairs_per_step=1", "eval_every=0").folder


def first_scores(folder):
    return [logged(folder, f"{side}_score")[0] for side in ("chosen", "rejected")]


def close_to(expected):
    return pytest.approx(expected.flatten().tolist(), abs=1e-4)


@torch.no_grad()
def assert_exports_what_it_trained(folder):
    """And transformers scores a padded batch with the export as it stands."""
    call("reward_model", folder, "mode=export", "export_dtype=float32")
    model, tokenizer = opened(folder / "export")
    batch = tokenizer.apply_chat_template(CHATS, padding=True, return_tensors="pt")
    assert as_reward(folder / "final") == close_to(model(**batch).logits)
    assert as_reward(folder / "export") == close_to(logits(model, tokenizer))


@pytest.mark.parametrize(
    ("family", "keys", "rank"),
    [
        ("llama", {"pad_token_id": None}, 0),  # it is read at the end token
        ("qwen3", {"pad_token_id": 0}, 2),  # it is read before it
        ("qwen2", {"pad_token_id": 3}, 0),
        ("mistral", {"pad_token_id": None}, 2),
        ("phi", {"pad_token_id": 3}, 0),
        ("gemma3", {}, 0),
        ("gpt2", {"pad_token_id": 3}, 0),
    ],
)
def test_a_reward_model_of_transformers_scores_trains_and_exports(family, keys, rank, save):
    base = save(family, **keys)
    expected = logits(*opened(base))
    assert as_reward(base) == close_to(expected)
    folder = train(base, f"lora_rank={rank}", "lr=0.01")
    assert first_scores(folder) == close_to(expected)
    assert_exports_what_it_trained(folder)
    names = load_file(base / "model.safetensors").keys()
    assert load_file(folder / "export/model.safetensors").keys() == names


def test_rewards_use_the_loader_that_trains(save, monkeypatch):
    base = save("gpt2", template=None)
    expected = logits(*opened(base))
    monkeypatch.delattr("plainloop.inputs.classifier.HubClassifier")
    assert as_reward(base) == close_to(expected)


@pytest.mark.parametrize(
    ("family", "auto", "labels", "task_type"),
    [
        ("llama", "CausalLM", 1, "SEQ_CLS"),
        ("gpt2", "CausalLM", 1, "SEQ_CLS"),
        ("mistral", "SequenceClassification", 3, "SEQ_CLS"),  # the adapter's head replaces it
        ("llama", "SequenceClassification", 1, None),  # the head is the base's
    ],
)
def test_an_adapter_of_pefts_scores_trains_and_exports(family, auto, labels, task_type, save):
    base = save(family, auto, pad="<|eot|>", pad_token_id=3, num_labels=labels)
    adapter, expected = adapted(base, task_type=task_type)
    assert as_reward(adapter) == close_to(expected)
    folder = train(adapter, "lr=0.01")
    assert first_scores(folder) == close_to(expected)
    assert_exports_what_it_trained(folder)


def test_an_adapter_whose_base_names_no_padding_takes_its_tokenizers(save):
    base = save("llama", "CausalLM", pad="<|end|>", pad_token_id=None)
    adapter, expected = adapted(base, pad_token_id=0)
    assert as_reward(adapter) == close_to(expected)


@pytest.mark.parametrize(
    ("family", "auto", "labels"),
    [
        ("bert", "SequenceClassification", 1),
        ("roberta", "MaskedLM", 3),
        ("deberta-v2", "SequenceClassification", 2),
        ("llama", "CausalLM", 2),
    ],
)
def test_encoders_and_labels_are_rewards_but_are_not_trained(family, auto, labels, save):
    adapter, expected = adapted(save(family, auto, pad="<|eot|>", template=None), labels)
    if labels == 1:
        assert as_reward(adapter) == close_to(expected)
    else:
        assert as_reward(f"{adapter}#label_1") == close_to(expected.softmax(dim=1)[:, 1])
        assert "Choose one" in refusal(as_reward, adapter)
    assert ("several labels" if family == "llama" else "is an encoder") in refusal(train, adapter)


def test_an_adapter_may_bring_a_larger_embedding(save):
    base = save("llama", "CausalLM", pad="<|eot|>", pad_token_id=3)
    adapter, expected = adapted(base, vocabulary=310, modules_to_save=["embed_tokens"])
    assert as_reward(adapter) == close_to(expected)


def test_a_classifier_that_lacks_its_head_is_refused(save):
    base = save("llama", "CausalLM")
    config = json.loads((base / "config.json").read_text())
    config["architectures"] = ["LlamaForSequenceClassification"]
    (base / "config.json").write_text(json.dumps(config))
    assert "lacks the weight score.weight" in refusal(as_reward, base)
    assert "score.weight" in refusal(train, base)


def test_a_reward_model_with_no_language_model_head_is_not_asked_to_write(save):
    row = {"prompt": PROMPT, "answer": "1"}
    assert "no language-model head" in refusal(lambda: train(save("llama"), row=row))


@pytest.mark.parametrize(("family", "rank"), [("llama", 2), ("gpt2", 0)])
def test_a_result_pads_though_its_base_could_not(family, rank, save):
    from peft import AutoPeftModelForSequenceClassification
    from transformers import AutoTokenizer

    folder = train(save(family, "CausalLM", pad_token_id=None), f"lora_rank={rank}", "lr=0.01")
    assert_exports_what_it_trained(folder)
    if rank:
        tokenizer = AutoTokenizer.from_pretrained(folder / "final")
        model = AutoPeftModelForSequenceClassification.from_pretrained(
            folder / "final", num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        batch = tokenizer.apply_chat_template(CHATS, padding=True, return_tensors="pt")
        assert as_reward(folder / "final") == close_to(model(**batch).logits)


@pytest.mark.parametrize(
    ("prompt", "is_stored", "paid"),
    [(CHATS[0][:1], False, 1), (CHATS[0][:1], True, 0), ("Say why. <think>", False, 0)],
)
def test_a_thought_that_the_template_opened_is_whole_for_rewards(
    prompt, is_stored, paid, checkpoint, tmp_path, capsys
):
    folder = with_template(checkpoint("llama"), "deepseek_r1_distill", tmp_path)
    cfg = grpo.Config(rewards={"trl.rewards:think_format_reward": 1}, reward_messages=True)
    cfg.chat = "false" if isinstance(prompt, str) else "auto"
    row = Row({"prompt": prompt}, "line 1")
    Encoder(cfg, loading.load_tokenizer(str(folder))).prompt(row)
    data = data_of([row])
    data.keys.predates_row_rules = is_stored
    rewards = Rewards(cfg, None, data, [row])
    seen = []
    rewards.add("spy", lambda texts: seen.extend(texts) or [0])
    [record] = rewards.score_text([row], [Completion([], [], [], "Hmm.\n</think>Yes.", True)])
    assert record["reward"] == paid
    assert seen == ["<think>\n" * paid + "Hmm.\n</think>Yes."]
    assert ("ends with <think>" in capsys.readouterr().err) == (not paid)
