import json
import math

import pytest
import torch
from conftest import downloaded
from helpers import (
    ROOT,
    arguments,
    assert_same_gradient,
    call,
    gradients,
    job_of,
    laid_out,
    lines,
    logged,
    outcome,
    refusal,
    run,
    write_rows,
)

import lm_dpo
from lm_dpo import Config
from plainloop import common
from plainloop.inputs.pair_layouts import preference_layout
from plainloop.models.messages import UserError
from plainloop.models.tokenizer import CharTokenizer
from plainloop.plumbing import pairs as pairs_job
from plainloop.plumbing.config import load_config
from plainloop.tasks import sentiment

PAIRS = [
    {"prompt": f"q{i}" * (i % 3 + 1), "chosen": "yes" * (i + 1), "rejected": f"no{i}"}
    for i in range(8)
]
WEIGHTS = [0.1, 3, 0, 1, 7, 0.5, 2, 1.4]
USER, GOOD, BAD = (
    {"role": r, "content": c}
    for r, c in (("user", "hi"), ("assistant", "good"), ("assistant", "bad"))
)


def first_gradients(monkeypatch, tmp_path, name, rows, *words):
    data = write_rows(tmp_path / f"{name}.jsonl", rows)
    return gradients(
        monkeypatch,
        "lm_dpo",
        *arguments("lm_dpo", tmp_path / name, f"data={data}", "eval_every=0", "lr=0", *words),
    )


def test_weights_are_exact_at_any_batch_size(tmp_path, monkeypatch):
    def gradient(name, rows, *words):
        return first_gradients(monkeypatch, tmp_path, name, rows, *words)

    weighted = [pair | {"weight": weight} for pair, weight in zip(PAIRS, WEIGHTS, strict=True)]
    whole = gradient("whole", weighted, "steps=1", "pairs_per_step=8")[0]
    singles = gradient("singles", weighted, "steps=8", "pairs_per_step=1")
    assert_same_gradient({name: sum(g[name] for g in singles) / 8 for name in whole}, whole)
    assert_same_gradient(
        gradient("micro", weighted, "steps=1", "pairs_per_step=8", "micro_batch=3")[0], whole
    )
    # And by hand, from eight runs that know nothing of weights.
    alone = [
        gradient(f"alone{i}", [pair], "steps=1", "pairs_per_step=1")[0]
        for i, pair in enumerate(PAIRS)
    ]
    assert_same_gradient(
        {
            n: sum(w * g[n] for w, g in zip(WEIGHTS, alone, strict=True)) / sum(WEIGHTS)
            for n in whole
        },
        whole,
    )


@pytest.mark.parametrize("bad", [None, -1, math.inf, math.nan, "heavy", True])
def test_a_bad_weight_is_refused_by_line(bad, tmp_path):
    rows = [pair | {"weight": bad if i == 2 else 1} for i, pair in enumerate(PAIRS)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    message = refusal(run, "lm_dpo", tmp_path / "run", f"data={data}")
    assert "1 dropped: weight must" in message and "rows.jsonl, line 3" in message


def test_the_reference_is_not_asked_again_in_later_epochs(tmp_path, monkeypatch):
    asked, logprobs = [], common.reply_logprobs
    monkeypatch.setattr(
        common,
        "reply_logprobs",
        lambda m, p: asked.append((logprobs(m, p).requires_grad, len(p))) or logprobs(m, p),
    )
    data = write_rows(tmp_path / "rows.jsonl", PAIRS)
    run(
        "lm_dpo",
        tmp_path / "run",
        f"data={data}",
        "eval_every=0",
        "epochs=3",
        "pairs_per_step=3",
        "nll_weight=0",
    )
    assert [sum(n for policy, n in asked if policy == kind) for kind in (False, True)] == [8, 24]
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(math.log(2))


def test_pairing():
    def pick_pairs(cfg, texts, rewards):
        return lm_dpo.pick_pairs(cfg, lm_dpo.word_vectors, texts, rewards)

    texts, rewards = (
        ["a b", "a b", "a c", "x y", "z z", "z", "q"],
        [0.9, 1.0, 0.8, 0.7, 0.1, 0.0, 0.2],
    )
    weighted = Config(weighting="deviation", pairing="multi")
    assert pick_pairs(Config(), texts, rewards) == [(1, 5, 1.0)]
    assert pick_pairs(Config(pairing="divpo"), texts, rewards) == [(3, 4, 1.0)]
    picks = pick_pairs(weighted, texts, rewards)  # mean distances among the good: 1/2, 1/2, 2/3, 1
    assert [pick[:2] for pick in picks] == [(0, 4), (1, 5), (2, 6), (3, 4)]
    assert [pick[2] for pick in picks] == pytest.approx([0, 0, 1 / 3, 1])
    assert pick_pairs(weighted, ["a", "b", "c"], [1, 1, 0]) == [(0, 2, 0.5), (1, 2, 0.5)]
    assert pick_pairs(Config(quality_gate=2, pairing="multi"), texts, rewards) == []


def test_an_unknown_variant_raises():
    zeros = torch.zeros(1, 2)
    with pytest.raises(ValueError, match="IPO"):
        lm_dpo.dpo_loss(zeros, zeros, zeros + 1, kind="IPO")


def test_the_pair_that_the_docstring_works_by_hand():
    logp = torch.tensor([[-4.0, -9.0]], requires_grad=True)
    loss, margin = lm_dpo.dpo_loss(logp, torch.tensor([[-5.0, -7.0]]), torch.ones(1, 2), beta=0.5)
    loss.backward()
    found = [margin.item(), loss.item(), *logp.grad[0].tolist()]
    assert found == pytest.approx([1.5, 0.20, -0.09, 0.09], abs=0.005)


@pytest.fixture
def prompts(tmp_path):
    rows = [{"prompt": f"p{i}", "answer": i} for i in range(40)]
    return f"data={write_rows(tmp_path / 'prompts.jsonl', rows)}"


def test_a_restart_reuses_a_finished_pool_unless_the_settings_differ(
    prompts, tmp_path, monkeypatch
):
    def stop_before_the_first_step(folder):
        def stop(*args):
            raise UserError("stopped")

        with monkeypatch.context() as patch:
            patch.setattr(lm_dpo, "Setup", stop)
            assert refusal(run, "lm_dpo", folder, prompts) == "stopped"

    run("lm_dpo", tmp_path / "whole", prompts)
    stop_before_the_first_step(tmp_path / "same")
    stop_before_the_first_step(tmp_path / "other")
    made = []
    monkeypatch.setattr(pairs_job, "say", lambda text: made.append(text.split()[1]))
    run("lm_dpo", tmp_path / "same", prompts)
    assert outcome(tmp_path / "same") == outcome(tmp_path / "whole")
    call("lm_dpo", tmp_path / "same", "mode=eval")
    assert made == []
    run("lm_dpo", tmp_path / "other", prompts, "seed=1")
    call("lm_dpo", tmp_path / "same", "mode=eval", "pool_size=3")
    assert made == ["training", "held-out", "held-out"]


def test_eval_writes_each_held_out_pair_with_its_margin(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", PAIRS)
    folder = run("lm_dpo", tmp_path / "run", f"data={data}").folder
    for mode in ("sample", "export", "eval"):
        call("lm_dpo", folder, f"mode={mode}")
    (sample,) = lines(folder / "eval_samples.jsonl")
    assert {key: sample[key] for key in PAIRS[0]} in PAIRS
    assert sample["margin"] == json.loads((folder / "eval.json").read_text())["margin"]


def test_held_out_samples_and_their_kl(prompts, tmp_path):
    folder = run("lm_dpo", tmp_path / "run", prompts, "lr=0.01").folder
    distances = logged(folder, "sequence_kl", "eval")
    assert distances[0] == pytest.approx(0, abs=1e-5) and abs(distances[-1]) > 1e-3

    # Greedy replies of one token: their KL can be read off the two models' next-token logits.
    cfg = call("lm_dpo", folder, "mode=eval", "eval_temperature=0", "max_new_tokens=1")
    models = [job_of(cfg).trained_model(), job_of(cfg).starting_model()]
    samples = lines(folder / "eval_samples.jsonl")
    assert len(samples) == 2
    for sample in samples:
        ids = CharTokenizer().encode(sample["prompt"])
        logp, ref_logp = (m.head(m.read([ids], [[0]]))[0].log_softmax(dim=0) for m in models)
        assert sample["sequence_kl"] == pytest.approx((logp - ref_logp)[logp.argmax()].item(), 1e-3)
    assert {"quality_se", "pass@1"} <= json.loads((folder / "eval.json").read_text()).keys()

    call("lm_dpo", folder, "mode=sample", f"eval_{prompts}", "pool_size=2")
    asked = [line["prompt"] for line in lines(folder / "answers.jsonl")]
    assert asked == [f"p{i // 2}" for i in range(80)]


def test_eval_temperature_changes_no_pair(prompts, tmp_path):
    for name, word in (("plain", "eval_temperature=null"), ("cold", "eval_temperature=0.1")):
        run("lm_dpo", tmp_path / name, prompts, word, "steps=1")
    plain, cold = outcome(tmp_path / "plain"), outcome(tmp_path / "cold")
    for name in ("pairs.jsonl", "eval_pairs.jsonl", "model.safetensors"):
        assert plain[name] == cold[name]
    assert plain["after"]["quality"] != cold["after"]["quality"]


@pytest.mark.slow
def test_the_sentiment_judge_likes_a_happy_review():
    downloaded(sentiment.JUDGE)
    endings = [" a joy from start to finish.", " a dull, tiresome mess."] * 17  # two batches
    scores = sentiment.positive(["Movie review: The film is"] * len(endings), endings)
    assert scores == pytest.approx([1, 0] * 17, abs=0.01)
    train, held_out = ({row["prompt"] for row in sentiment.rows(s)} for s in ("train", "eval"))
    assert len(train) == 192 and len(held_out) >= 32 and not train & held_out


def test_distance_by_ngrams_or_the_users_embedding(tmp_path):
    assert lm_dpo.deviations(lm_dpo.word_vectors, ["a b c", "c b a"]).tolist() == [0, 0]
    assert lm_dpo.deviations(
        lm_dpo.embedder("words", 2), ["a b c", "a b d"]
    ).tolist() == pytest.approx([0.5, 0.5])
    (tmp_path / "e.py").write_text(
        "def embed(texts): return [[len(t) == 1, len(t) > 1] for t in texts]"
    )
    assert lm_dpo.deviations(
        lm_dpo.embedder(f"{tmp_path}/e.py:embed", 1), ["a", "b", "cc"]
    ).tolist() == [0.5, 0.5, 1]


def test_the_pairs_that_a_run_wrote_train_the_same_run(tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"p{i}"} for i in range(6)])
    distance = f"distance={ROOT}/tests/rewards.py:letters"
    run("lm_dpo", tmp_path / "a", f"data={prompts}", "eval_every=0", "pool_size=12", distance)
    run("lm_dpo", tmp_path / "b", f"data={tmp_path}/a/pairs.jsonl", "eval_every=0")
    assert logged(tmp_path / "a", "grad_norm") == logged(tmp_path / "b", "grad_norm")
    assert len({pair["weight"] for pair in lines(tmp_path / "a/pairs.jsonl")}) > 1


def test_pairs_from_scored_responses_in_either_form(tmp_path):
    wide = [{"prompt": "p", "responses": ["aa", "b", "ccc"], "scores": [1, 0, 0.4]}]
    long = [
        {"prompt": "p", "response": text, "score": score}
        for text, score in (("aa", 1), ("b", 0), ("ccc", 0.4))
    ]
    for name, rows in (("wide", wide), ("long", long)):
        run(
            "lm_dpo",
            tmp_path / name,
            f"data={write_rows(tmp_path / f'{name}.jsonl', rows)}",
            "pairing=plain",
            "eval_every=0",
        )
        assert [(p["chosen"], p["rejected"]) for p in lines(tmp_path / name / "pairs.jsonl")] == [
            ("aa", "b")
        ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "hi", "chosen": "good", "rejected": "bad"}, ("hi", "good", "bad")),
        (
            {"instruction": "do", "input": "it", "output": "x", "chosen": "a", "rejected": "b"},
            ("do\n\nit", "a", "b"),
        ),
        (
            {"instruction": "hi", "history": [["hi", "bad"]], "chosen": "a", "rejected": "b"},
            ([USER, BAD, USER], "a", "b"),
        ),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, ([USER], [GOOD], [BAD])),
        (
            {"prompt": "hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
            ([USER], [GOOD], [BAD]),
        ),
        (
            {"chosen": [USER, BAD, USER, GOOD], "rejected": json.dumps([USER, BAD, USER, BAD])},
            ([USER, BAD, USER], [GOOD], [BAD]),
        ),
        (
            {
                "conversations": [{"from": "human", "value": "hi"}],
                "chosen": {"from": "gpt", "value": "good"},
            }
            | {"rejected": {"from": "gpt", "value": "bad"}},
            ([USER], [GOOD], [BAD]),
        ),
        (
            {"chosen": "The sky is blue", "rejected": "The sky is black"},
            ("The sky is", " blue", " black"),
        ),
    ],
)
def test_preference_formats(row, expected):
    [parsed] = laid_out([row], preference_layout)
    assert (parsed["prompt"], parsed["chosen"], parsed["rejected"]) == expected


def test_an_implicit_prompt_ends_at_the_last_shared_marker():
    prompt = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    chosen, rejected = " I think so.\n\nHuman: and?\n\nAssistant: more", " I think not."
    row = {"chosen": prompt + chosen, "rejected": prompt + rejected}
    [parsed] = laid_out([row], preference_layout)
    assert (parsed["prompt"], parsed["chosen"], parsed["rejected"]) == (prompt, chosen, rejected)


def test_drops_and_cuts_are_counted_and_kept_pairs_have_tokens_on_both_sides(tmp_path, capsys):
    texts = [
        ("p", "a", "b"),
        ("p", "a", "a"),
        ("p", " ", "b"),
        ("p" * 8, "a", "b"),
        ("p", "a" * 9, "b"),
        ("p", "x" * 9, "x" * 10),
    ]
    rows = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in texts]
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "max_length=8", "max_dropped=0.9"]
    cfg = load_config(Config, arguments("lm_dpo", tmp_path / "run", *words, "eval_every=0"))
    assert [(p.prompt_ids, *p.replies) for p in job_of(cfg).read_preferences().train] == [
        ([112], [97, 256], [98, 256]),
        ([112], [97] * 7, [98, 256]),
    ]
    shown = capsys.readouterr().err.splitlines()
    for n, (line, reason) in enumerate(
        zip(shown, ["equals", "empty", "prompt alone", "1 cut", "do not differ"], strict=True), 2
    ):
        assert reason in line and f"line {n}" in line
