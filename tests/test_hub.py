"""Checkpoints, tokenizers and adapters, against transformers and peft."""

import json
import shutil
import sys

import pytest
import torch
from conftest import ARCHITECTURES
from helpers import (
    VARIED,
    assert_same_gradient,
    call,
    job_of,
    logged,
    logits_of,
    prompt_ids,
    randomise,
    refusal,
    tool_session,
    write_rows,
)
from safetensors.torch import load_file, save_file
from test_models import (
    PROMPTS,
    REPLIES,
    assert_sampler_agrees_with_trainer,
    grads,
    sample,
    saved_bytes,
)

import grpo
from plainloop.models import loading, lora
from plainloop.models.decoder import Decoder
from plainloop.models.saving import network
from plainloop.models.tokenizer import HFTokenizer

pytestmark = pytest.mark.slow
IDS = torch.arange(5, 105)[None]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the cat, é 12 "}]
SMALL = [
    "grpo_hf",
    "steps=2",
    "prompts_per_step=2",
    "group_size=3",
    "max_new_tokens=6",
    "eval_every=0",
    "lr=1e-2",
    VARIED,
]
SMALL += ["device=cpu"]


def load(folder, **keys):
    cfg = grpo.Config(model=str(folder), **keys)
    return job_of(cfg).starting_model()


def theirs(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def assert_same_logits(ours, other, atol=1e-4, ids=IDS):
    torch.testing.assert_close(logits_of(ours, ids), other(ids).logits[0], atol=atol, rtol=1e-4)


def edited(folder, tmp_path, name="config.json", drop=(), **keys):
    copy = shutil.copytree(folder, tmp_path / "edited", dirs_exist_ok=True)
    config = json.loads((copy / name).read_text()) | keys
    (copy / name).write_text(
        json.dumps({key: value for key, value in config.items() if key not in drop})
    )
    return copy


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_and_gradients_match_transformers_alone_padded_and_cached(name, checkpoint):
    ours, other = load(checkpoint(name)), theirs(checkpoint(name))
    assert isinstance(ours, Decoder) == (name not in ("sliding", "linear_rope", "moe", "gpt2"))
    assert_same_logits(ours, other)
    logits = [
        other(torch.tensor([p + r])).logits[0, len(p) - 1 : -1]
        for p, r in zip(PROMPTS, REPLIES, strict=True)
    ]
    expected = torch.stack(
        [x.log_softmax(-1)[range(len(r)), r].sum() for x, r in zip(logits, REPLIES, strict=True)]
    )
    wanted = grads(other, expected.sum())
    kept = {}
    for ours.checkpointing in (False, True):
        shared, kept[ours.checkpointing] = saved_bytes(
            lambda: ours.logprobs(PROMPTS, REPLIES).sum(dim=1)
        )
        torch.testing.assert_close(shared, expected, atol=1e-4, rtol=1e-4)
        assert_same_gradient(grads(network(ours), shared.sum()), wanted)
    assert kept[True] < 0.6 * kept[False]
    tokenizer = HFTokenizer(checkpoint(name))
    tokenizer.eos_ids = list(
        range(0, 290, 20)
    )  # so that rows end, and leave the batch, at different times
    assert_sampler_agrees_with_trainer(
        ours, PROMPTS * 2, sample(ours, PROMPTS * 2, tokenizer, temperature=0.7), 0.7
    )


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_the_older_layout_of_rope_settings(name, checkpoint, tmp_path):
    rope = dict(json.loads((checkpoint(name) / "config.json").read_text())["rope_parameters"])
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if name == "llama3" else None}
    assert_same_logits(
        load(edited(checkpoint(name), tmp_path, drop=["rope_parameters"], **old)),
        theirs(checkpoint(name)),
    )


def test_real_checkpoints_match_transformers(smol, distilgpt2):
    for folder in (smol, distilgpt2):
        ids = torch.tensor(
            [
                HFTokenizer(folder).encode(
                    "A baker sold 48 loaves in April, and half as many in May. " * 6
                )
            ]
        )
        assert_same_logits(load(folder, lora_rank=2), theirs(folder), atol=1e-3, ids=ids)


def assert_same_ids(folder):
    from transformers import AutoTokenizer

    ours, other = HFTokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in ("the cat sat", "ends in a space ", " é\n\n1234 🙂"):
        assert prompt_ids(ours, text, chat="false") == other(text).input_ids
        assert ours.decode(ours.encode(text)) == text
    for chat in (CHAT, CHAT[1:]) if other.chat_template else ():
        ids = other.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert prompt_ids(ours, chat[-1]["content"], "Be brief." * (len(chat) - 1)) == ids
        assert (
            prompt_ids(ours, ours.render(chat, True, {})) == ids
        )  # not wrapped again, and no second BOS
        whole = [*chat, {"role": "assistant", "content": " hello"}]
        assert (
            ours.encode(ours.render(whole, False, {}))
            == other.apply_chat_template(whole)["input_ids"]
        )


def test_token_ids_match_transformers(checkpoint, tmp_path):
    assert_same_ids(checkpoint("llama"))
    assert HFTokenizer(checkpoint("llama")).eos_ids == [0, 3]
    thinking = edited(checkpoint("llama"), tmp_path)
    template = (
        (thinking / "chat_template.jinja")
        .read_text()
        .replace("assistant\n", "assistant\n<think>\n")
    )
    template = template.replace(
        "{{ m.content }}", "{% generation %}{{ m.content | tojson }}{% endgeneration %}"
    )
    (thinking / "chat_template.jinja").write_text(template)
    assert_same_ids(thinking)


def test_real_token_ids_match_transformers(smol, distilgpt2):
    assert_same_ids(smol)
    assert_same_ids(distilgpt2)


def test_a_chat_template_cannot_leave_the_sandbox(checkpoint, tmp_path):
    folder = edited(checkpoint("llama"), tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    )
    assert "SecurityError" in refusal(
        call, "grpo", *SMALL, f"model={folder}", f"out_dir={tmp_path}/run"
    )


def test_a_tool_marker_may_be_several_tokens(checkpoint):
    tokenizer = HFTokenizer(checkpoint("llama"))
    session, written = (
        tool_session({"<calc>": lambda x: int(x) * 2}, "</calc>", tokenizer),
        tokenizer.encode("so <calc>21</calc>"),
    )
    result = tokenizer.encode("42</calc>")
    assert len(tokenizer.encode("</calc>")) > 3
    forced = [session.next(i) for i in written + result + [9]]
    assert forced == [-1] * (len(written) - 1) + result + [-1, -1]
    assert session.sampled == [True] * len(written) + [False] * len(result) + [True]


@pytest.mark.parametrize(
    ("name", "rank"),
    [("llama", 4), ("qwen3", 4), ("gpt2", 4), ("moe", 4), ("llama", 0), ("moe", 0)],
)
def test_peft_loads_final_and_transformers_loads_export(name, rank, checkpoint, tmp_path):
    from peft import AutoPeftModelForCausalLM

    words = [
        *SMALL,
        f"model={checkpoint(name)}",
        f"out_dir={tmp_path}",
        f"lora_rank={rank}",
        "lora_alpha=10",
    ]
    ours = job_of(call("grpo", *words)).trained_model()
    call("grpo", tmp_path / "config.yaml", "mode=export")
    assert (logits_of(ours, IDS) - theirs(checkpoint(name))(IDS).logits[0]).abs().max() > 0.01
    final = (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "final")
        if rank
        else theirs(tmp_path / "final")
    )
    assert_same_logits(ours, final)
    assert_same_logits(ours, theirs(tmp_path / "export"))
    assert HFTokenizer(tmp_path / "export").render(CHAT, True, {}) == HFTokenizer(
        checkpoint(name)
    ).render(CHAT, True, {})


@pytest.fixture
def adapter(checkpoint, tmp_path):
    """A non-zero adapter that peft wrote, with dropout in its config."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=4, lora_alpha=6, lora_dropout=0.3, use_rslora=True, target_modules=["q_proj", "up_proj"]
    )
    model = randomise(get_peft_model(theirs(checkpoint("qwen2")), config), only="lora_B").eval()
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"


def test_a_peft_adapter_is_the_start_and_the_reference(adapter, checkpoint, tmp_path):
    model, folder = adapter
    assert_same_logits(load(folder, lora_rank=16), model)
    assert_same_logits(
        load(checkpoint("qwen2"), adapter=str(folder)), model
    )  # merged, for full fine-tuning
    start = [f"model={checkpoint('qwen2')}", f"adapter={folder}"]
    call("grpo", *SMALL, *start, "beta=0.1", f"out_dir={tmp_path}/grpo")
    call(
        "lm_dpo",
        "lm_dpo_hf",
        *start,
        "steps=1",
        "eval_every=0",
        "device=cpu",
        f"out_dir={tmp_path}/dpo",
    )
    kl = logged(tmp_path / "grpo", "kl")
    assert kl[0] == pytest.approx(0, abs=1e-7) and kl[1] > 1e-5
    assert logged(tmp_path / "dpo", "loss") == pytest.approx([0.693147], abs=1e-5)
    assert (
        logged(tmp_path / "dpo", "grad_norm")[0] > 0
        and logged(tmp_path / "grpo", "grad_norm")[0] > 0
    )
    assert "use_dora" in refusal(
        lambda: load(edited(folder, tmp_path, "adapter_config.json", use_dora=True))
    )


@pytest.mark.parametrize(("name", "rank"), [("qwen3", 4), ("qwen3", 0), ("gpt2", 4)])
def test_under_bfloat16_small_steps_still_land(name, rank, checkpoint, tmp_path):
    words = [w for w in SMALL if not w.startswith("lr=")] + [
        f"model={checkpoint(name)}",
        f"lora_rank={rank}",
        "lr=5e-6",
    ]
    cfg = call("grpo", *words, "dtype=bf16", f"out_dir={tmp_path}")
    start, saved = (
        job_of(cfg).starting_model(),
        load_file(cfg.run_folder.checkpoints().popitem()[1]),
    )
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    assert all(p.dtype == torch.bfloat16 for p in start.parameters() if not p.requires_grad)
    moved = [
        saved[f"model/{n}"] != p
        for n, p in start.named_parameters()
        if p.requires_grad and "proj" in n
    ]
    assert torch.cat([m.flatten() for m in moved]).float().mean() > 0.9
    low, full = (
        m.logprobs([IDS[0].tolist()], REPLIES[:1]) for m in (start, load(checkpoint(name)))
    )
    assert low.dtype == torch.float32 and 0 < (low - full).abs().max() < 0.05
    assert not isinstance(start, Decoder) or start.frequencies.dtype == torch.float32


def test_gold_rows_of_the_users_work_with_a_hub_model(checkpoint, tmp_path, monkeypatch):
    gold = "<think>\nok</think>\n```bash\necho 1 > a.py\n```\n```bash\nsubmit now\n```"
    row = {
        "prompt": "fix<think>\n",
        "completion": gold,
        "submit_command": "submit  now",
        "gold_paths": ["./a.py"],
    }
    words = [
        "grpo_gold",
        f"model={checkpoint('llama')}",
        f"data={write_rows(tmp_path / 'rows.jsonl', [row])}",
        "chat=false",
    ]
    cfg = call(
        "grpo",
        *words,
        "steps=1",
        "eval_every=0",
        "max_new_tokens=4",
        "device=cpu",
        f"out_dir={tmp_path}/run",
    )
    setup = grpo.read_setup(cfg, job_of(cfg))
    assert (
        setup.tokenizer.decode(setup.problems[0].replies[0], keep_special=True)
        == gold.removeprefix("<think>\n") + "<|end|>"
    )
    model = job_of(cfg).starting_model()
    _, [record] = grpo.rollouts(
        cfg, model, setup, {0: setup.problems[0]}, grpo.training_round(cfg, 1)
    )
    assert record["accuracy"] == 1
    assert (
        logged(tmp_path / "run", "accuracy") == [0] and logged(tmp_path / "run", "grad_norm")[0] > 0
    )


def test_checkpoints_that_cannot_be_trusted_are_refused(checkpoint, tmp_path, monkeypatch):
    folder = edited(checkpoint("llama"), tmp_path)
    weights = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(weights | {"model.extra.bias": torch.ones(1)}, folder / "model.safetensors")
    assert "model.extra.bias" in refusal(load, folder)
    save_file(
        {k: v for k, v in weights.items() if k != "model.norm.weight"}, folder / "model.safetensors"
    )
    assert "lacks the weight model.norm.weight" in refusal(load, folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "not a whole safetensors" in refusal(load, folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never loaded" in refusal(load, folder)
    assert "quantised" in refusal(
        load, edited(checkpoint("llama"), tmp_path, quantization_config={"quant_method": "gptq"})
    )

    remote = edited(
        checkpoint("llama"), tmp_path, model_type="mine", auto_map={"AutoConfig": "mine.Config"}
    )
    (remote / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "cannot load" in refusal(load, remote) and not (tmp_path / "ran").exists()
    sliding = checkpoint("sliding")
    monkeypatch.setitem(sys.modules, "transformers", None)
    message = refusal(load, sliding)
    assert 'pip install ".[hf]"' in message


def test_a_prompt_longer_than_the_context_is_refused_before_the_weights_load(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "load_model", None)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "x y " * 100}])
    message = refusal(
        call,
        "grpo",
        *SMALL,
        f"model={checkpoint('llama')}",
        f"data={data}",
        f"out_dir={tmp_path}/run",
    )
    assert "line 1" in message and "context of 128" in message


def test_lora_on_gpt2_skips_the_tied_head(checkpoint):
    names = {
        name.split(".")[-1] for name in lora.lora_layers(load(checkpoint("gpt2"), lora_rank=2))
    }
    assert names == {"c_attn", "c_proj", "c_fc"}
