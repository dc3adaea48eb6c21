"""distill.py against hand-worked numbers and the exact reverse KL."""

import json
import shutil

import pytest
import torch
from helpers import call, logged, logits_of, refusal, run
from test_structure import pasted


def test_the_reply_that_the_docstring_works_by_hand():
    logp = torch.tensor([[0.4, 0.5, 0.9]]).log().requires_grad_()
    teacher = torch.tensor([[0.05, 1.0, 0.1]]).log()
    loss, kl = pasted("distill")(logp, teacher, torch.tensor([[True, True, False]]), 2)
    loss.backward()
    assert [kl.item(), *logp.grad[0].tolist()] == pytest.approx([0.69, 1.04, -0.35, 0], abs=0.005)


def test_the_mean_gradient_is_that_of_the_exact_reverse_kl():
    logits = torch.randn(7, dtype=torch.float64, requires_grad=True)
    student = logits.log_softmax(dim=0)
    teacher = torch.randn(7, dtype=torch.float64).log_softmax(dim=0)
    exact = torch.nn.functional.kl_div(teacher, student, reduction="sum", log_target=True)
    each = [pasted("distill")(student, teacher, torch.arange(7) == token, 1) for token in range(7)]
    losses, kls = map(torch.stack, zip(*each, strict=True))
    p = student.exp().detach()
    gradients = [torch.autograd.grad(x, logits, retain_graph=True) for x in (p @ losses, exact)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(p @ kls, exact.detach())


def test_the_student_moves_to_its_teacher_and_a_copy_of_it_is_at_0(tmp_path):
    final = run("sft", tmp_path / "first", "warm_steps=150").folder / "final"
    teacher = shutil.copytree(final, tmp_path / "teacher")
    words = [
        f"teacher={teacher}",
        "eval_size=32",
        "steps=60",
        "eval_every=60",
        "lr=0.02",
        "save_every=0",
    ]
    run("distill", tmp_path / "run", *words, "prompts_per_step=32")
    before, after = logged(tmp_path / "run", "teacher_kl", "eval")
    assert after < 0.7 * before
    call(
        "distill",
        "task=spelling",
        f"model={teacher}",
        words[0],
        "mode=eval",
        f"out_dir={tmp_path}/0",
    )
    assert json.loads((tmp_path / "0/eval.json").read_text())["teacher_kl"] == 0

    shutil.copy(tmp_path / "run/final/model.safetensors", teacher)
    assert "different teacher" in refusal(call, "distill", tmp_path / "run", "steps=61")


def test_only_training_and_evaluation_need_the_teacher(tmp_path):
    final = run("sft", tmp_path / "first").folder / "final"
    teacher = shutil.copytree(final, tmp_path / "teacher")  # no run's result, so none keeps a copy
    run("distill", tmp_path / "run", f"teacher={teacher}", "lora_rank=2")
    teacher.rename(tmp_path / "moved")
    for mode in ("sample", "export"):
        call("distill", tmp_path / "run", f"mode={mode}")
    assert (tmp_path / "run/export/model.safetensors").exists()
    assert "add teacher=NEW_PATH" in refusal(call, "distill", tmp_path / "run", "mode=eval")
    call("distill", tmp_path / "run", "mode=eval", f"teacher={tmp_path}/moved")


def test_a_missing_teacher_or_one_with_other_ids_is_refused_by_name(tmp_path):
    assert refusal(run, "distill", tmp_path, "teacher=").startswith("teacher must name")
    assert refusal(run, "distill", tmp_path, "teacher=./gone").startswith("teacher: there is no")
    assert "other ids" in refusal(run, "distill", tmp_path, "task=lookup")  # it has more tokens


@pytest.mark.slow
def test_a_teacher_of_another_family_grades_as_transformers_does(checkpoint, tmp_path, monkeypatch):
    from helpers import replay
    from transformers import AutoModelForCausalLM

    prompts = []
    replay(monkeypatch, lambda n, prompt: prompts.append(prompt) or [40, 41, 42])
    words = [f"model={checkpoint('llama')}", f"teacher={checkpoint('gpt2')}", "prompts_per_step=1"]
    call("distill", "distill_hf", *words, "steps=1", "eval_every=0", f"out_dir={tmp_path}")
    ids = torch.tensor([[*prompts[0], 40, 41, 42]])
    labels = ids.masked_fill(torch.arange(ids.size(1)) < len(prompts[0]), -100)
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(checkpoint(name))(ids, labels=labels).loss.item()
        for name in ("llama", "gpt2")
    )
    assert logged(tmp_path, "teacher_kl") == pytest.approx([teacher - student], abs=1e-4)


@pytest.mark.slow
def test_a_teacher_that_was_published_in_16_bits_stays_so_and_grades_alike(checkpoint, tmp_path):
    import shutil

    from transformers import AutoModelForCausalLM

    from plainloop.models import loading

    folder = shutil.copytree(checkpoint("llama"), tmp_path / "teacher")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    teacher = loading.load_model(str(folder), torch.device("cpu"), only_scores=True)
    assert {weight.dtype for weight in teacher.model.layers.parameters()} == {torch.bfloat16}
    ids = torch.arange(20, 32)[None]
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits[0]
    torch.testing.assert_close(logits_of(teacher, ids), expected, atol=1e-5, rtol=1e-4)
