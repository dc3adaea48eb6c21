"""kto.py against hand-worked numbers and TRL."""

import pytest
import torch
from helpers import (
    assert_same_gradient,
    gradients,
    laid_out,
    lines,
    logged,
    refusal,
    run,
    write_rows,
)
from test_structure import pasted
from test_trl import SETTINGS, base_as_reference, trl_step  # noqa: F401

from plainloop import common
from plainloop.inputs.pair_layouts import kto_layout

USER = {"role": "user", "content": "hi"}
REPLY = {"role": "assistant", "content": "yo"}


def test_the_rows_that_the_docstring_works_by_hand():
    logp = torch.tensor([3.0, 1.0], requires_grad=True)
    losses = pasted("kto")(logp, torch.zeros(2), torch.tensor([True, False]), 1.0, 0.5)
    losses.sum().backward()
    found = losses.tolist() + logp.grad.tolist()
    assert found == pytest.approx([0.27, 0.5, -0.10, 0.125], abs=0.005)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "hi", "completion": "yo", "label": True}, ("hi", "yo", True)),
        ({"question": "hi", "response": "yo", "label": "0"}, ("hi", "yo", False)),
        ({"messages": [USER, REPLY], "label": "False"}, ([USER], "yo", False)),
        ({"instruction": "hi", "output": "yo", "kto_tag": 1.0}, ("hi", "yo", True)),
    ],
)
def test_layouts(row, expected):
    [parsed] = laid_out([row], kto_layout)
    assert (parsed["prompt"], parsed["completion"], parsed["label"]) == expected


@pytest.mark.parametrize("label", [{"label": "maybe"}, {"label": None}, {"label": 3}, {}])
def test_a_label_that_is_neither_good_nor_bad_is_refused_by_line(label, tmp_path):
    rows = [{"prompt": "a", "completion": "b"} | one for one in ({"label": True}, label)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    message = refusal(run, "kto", tmp_path / "run", f"data={data}")
    assert "label is neither" in message and "line 2" in message


def test_a_pair_is_a_good_and_a_bad_row_and_the_margin_rises(tmp_path):
    pairs = [{"prompt": str(i), "chosen": "yes", "rejected": "no"} for i in range(30)]
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    for name, own in (("pairs", pairs), ("rows", rows)):
        run(
            "kto", tmp_path / name, f"data={write_rows(tmp_path / f'{name}.jsonl', own)}", "lr=0.01"
        )
    assert logged(tmp_path / "pairs", "grad_norm") == logged(tmp_path / "rows", "grad_norm")
    assert logged(tmp_path / "rows", "loss")[0] == pytest.approx(0.5)
    last = [one for one in lines(tmp_path / "rows/samples.jsonl") if one["split"] == "eval"][-4:]
    gains = [one["gain"] for one in last]
    margin = 0.5 * (gains[0] - gains[1] + gains[2] - gains[3]) / 2
    assert logged(tmp_path / "rows", "margin", "eval")[-1] == pytest.approx(margin) and margin > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])  # z is above 0 in the first, and held at 0 in the second
def test_loss_and_gradient_are_trls(sign, checkpoint, tmp_path, monkeypatch):
    import trl

    texts = [("the cat ", "sat on the mat"), ("hello", " to the user"), ("a", " b"), ("x ", "said")]
    rows = [{"prompt": p, "completion": c, "label": i != 1} for i, (p, c) in enumerate(texts)]
    keys = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 2.0}
    config = trl.KTOConfig(tmp_path, per_device_train_batch_size=4, **keys, **SETTINGS)

    def signed(trainer):
        # z depends on which rows are neighbours, so we must draw them in TRL's order.
        for place, prompt in zip(
            common.draw_rows(4, 4, 0, 1), trainer.train_dataset["prompt"], strict=True
        ):
            ours[place] = next(row for row in rows if row["prompt"] == prompt)
        for name, p in trainer.model.named_parameters():
            p.data *= sign / 10 if "lora_B" in name else 1
        trainer.model.save_pretrained(tmp_path / "adapter")

    ours = list(rows)
    folder = checkpoint("llama")
    expected, loss = trl_step(trl.KTOTrainer, config, folder, rows, tmp_path, signed)
    words = [f"model={folder}", f"adapter={tmp_path}/adapter", f"out_dir={tmp_path}/run"]
    words += [f"data={write_rows(tmp_path / 'rows.jsonl', ours)}", "rows_per_step=4", "steps=1"]
    words += ["chat=false", "eval_every=0", "micro_batch=3", *(f"{k}={keys[k]}" for k in keys)]
    assert_same_gradient(gradients(monkeypatch, "kto", *words)[0], expected)
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(loss, rel=1e-4)
    assert (logged(tmp_path / "run", "z")[0] > 0) == (sign == 1)
