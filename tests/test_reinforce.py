import itertools
import json

import pytest
import torch
from helpers import (
    arguments,
    assert_same_gradient,
    call,
    job_of,
    lines,
    logged,
    outcome,
    randomise,
    run,
    write_rows,
)
from safetensors.torch import load_file

import reinforce
from plainloop.models import loading, sampler
from plainloop.plumbing.config import load_config
from reinforce import ANSWER, NO_EDGE, SUMMARIZE, Graph


def parts(tmp_path, *words):
    cfg = load_config(reinforce.Config, arguments("reinforce", tmp_path, *words))
    setup = job_of(cfg).read_setup()
    model = job_of(cfg).starting_model()
    return cfg, setup, model, reinforce.Controller(cfg.width, cfg.controller_width)


class Forced:
    """A generator whose noise is so large that the controller must draw these labels."""

    def __init__(self, labels):
        self.labels = list(labels)

    def gumbel(self, size):
        return 1e4 * torch.eye(size)[self.labels.pop(0)].numpy()


def test_the_estimators_mean_is_the_exact_gradient(tmp_path):
    cfg, setup, model, controller = parts(tmp_path, "max_nodes=2")
    randomise(controller, 0.3)
    ends = [[ANSWER], [NO_EDGE]]  # every way that a graph of two steps can go
    paths = ends + [[first, ANSWER] for first in range(6)]
    paths += [
        [first, second, third]
        for first in range(6)
        for second in [*range(6), NO_EDGE]
        for third in range(8)
    ]
    graphs = [Graph(i, ["3+4*2-1"]) for i in range(len(paths))]
    decisions = reinforce.Decisions(
        cfg, setup.tokenizer, model, controller, graphs, [Forced(path) for path in paths]
    )
    reinforce.reason(cfg, setup, model, graphs, decisions)
    logp, rewards = decisions.logp, torch.tensor([(-1.0) ** (sum(path) % 3) for path in paths])
    p = logp.exp().detach()
    assert p.sum().item() == pytest.approx(1, abs=1e-5)

    def gradient(value):
        names, params = zip(*controller.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(value, params, retain_graph=True), strict=True))

    exact = gradient(-(logp.exp() * rewards).sum())
    for baseline in (0.0, 0.7):
        losses = reinforce.reinforce_loss(logp, 0 * logp, rewards - baseline)
        assert_same_gradient(gradient((p * losses).sum()), exact)
    both = torch.tensor(
        list(itertools.product(range(len(paths)), repeat=2))
    )  # every group of two samples
    losses = reinforce.reinforce_loss(
        logp[both], 0 * logp[both], rewards[both] - reinforce.leave_one_out(rewards[both])
    )
    assert_same_gradient(gradient((p[both].prod(dim=1) * losses.mean(dim=1)).sum()), exact, 1e-3)


def test_the_lms_weights_never_change_and_it_writes_every_node(tmp_path, monkeypatch):
    loaded, written, load, generate = [], set(), loading.load_model, sampler.generate
    monkeypatch.setattr(
        loading, "load_model", lambda *args, **k: loaded.append(load(*args, **k)) or loaded[-1]
    )
    monkeypatch.setattr(
        sampler, "generate", lambda *a, **k: [written.add(c.text) or c for c in generate(*a, **k)]
    )
    run("reinforce", tmp_path, "weight_decay=0.1", "show_every=1")
    torch.testing.assert_close(
        loaded[0].state_dict(), load_file(tmp_path / "base/model.safetensors"), rtol=0, atol=0
    )
    assert (
        all(p.grad is None for p in loaded[0].parameters())
        and min(logged(tmp_path, "grad_norm")) > 0
    )
    assert {sample["completion"] for sample in lines(tmp_path / "samples.jsonl")} <= written


def test_graphs_keep_to_their_edges_and_budget(tmp_path):
    cfg, setup, model, _ = parts(
        tmp_path, "token_budget=6", "warm_steps=0"
    )  # this LM always writes all 4 tokens
    chains = [(), (0,), (5, SUMMARIZE, 0, 0)]
    graphs = [Graph(i, ["4*7+g"]) for i in range(3)]
    reinforce.reason(
        cfg,
        setup,
        model,
        graphs,
        reinforce.chain_policy(lambda graph: chains[graph.index]),
    )
    assert [graph.tokens for graph in graphs] == [4, 4 + 4, 6 + 4]
    assert graphs[2].edges == [[], [(0, 5)], [(1, SUMMARIZE), (0, SUMMARIZE)], [(2, ANSWER)]]
    assert reinforce.node_prompt(cfg, ["8+g", "g=6"], graphs[2].edges[2]) == "8+gSg=6S:"


def test_the_moving_baseline_is_used_before_it_is_updated(tmp_path):
    run("reinforce", tmp_path, "baseline_start=-0.5", "baseline_momentum=0.8")
    used, rewards = logged(tmp_path, "baseline"), logged(tmp_path, "reward")
    assert used == pytest.approx(
        [-0.5] + [0.8 * b + 0.2 * r for b, r in zip(used[:-1], rewards, strict=False)]
    )


def test_early_stopping_keeps_the_best_weights(tmp_path, monkeypatch):
    scores, seen, evaluate = iter([0, 1, 3, 2, 3, 1, 9, 9]), [], reinforce.evaluate

    def scripted(cfg, setup, model, controller, rows):
        metrics, samples = evaluate(cfg, setup, model, controller, rows)
        seen.append(
            (
                [row.columns["prompt"] for row in rows],
                {k: v.clone() for k, v in controller.state_dict().items()},
            )
        )
        return metrics | {"reward": next(scores) if rows is setup.validation else 0}, samples

    monkeypatch.setattr(reinforce, "evaluate", scripted)
    cfg = run(
        "reinforce", tmp_path, "steps=20", "eval_every=1", "patience=3", "keep_best_only=true"
    )
    assert logged(tmp_path, "step") == [1, 2, 3, 4, 5]
    assert all(rows == seen[0][0] for rows, _ in seen[:6]) and not set(seen[-1][0]) & set(
        seen[0][0]
    )
    for weights in (load_file(tmp_path / "final/controller.safetensors"), seen[-1][1]):
        torch.testing.assert_close(weights, seen[2][1], rtol=0, atol=0)
    assert [path.name for path in cfg.run_folder.checkpoints().values()] == [
        "step-00000002.safetensors"
    ]


def test_the_report_has_baselines_and_sample_prints_the_graph(tmp_path, capsys):
    run("reinforce", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert set(report["baselines"]) == {"direct", "random", "best_fixed"} and {
        "accuracy",
        "tokens",
    } < set(report["after"])
    assert sum(
        logged(tmp_path, f"use/{name}")[0] for name in reinforce.STRATEGIES
    ) == pytest.approx(1)
    before = outcome(tmp_path)
    call("reinforce", tmp_path / "config.yaml", "mode=sample", "prompt=g*(4+5)")
    shown = capsys.readouterr().out
    assert (
        "[0] Question: g*(4+5)" in shown and "Answer of [" in shown and outcome(tmp_path) == before
    )


def test_test_data_is_scored_also_when_nothing_is_validated(tmp_path):
    _, setup, *_ = parts(tmp_path / "first")
    rows = [{key: one.columns[key] for key in ("prompt", "answer")} for one in setup.test]
    test_data = f"test_data={write_rows(tmp_path / 'test.jsonl', rows)}"
    run("reinforce", tmp_path / "run", "eval_every=0", test_data)
    report = json.loads((tmp_path / "run/report.json").read_text())
    samples = lines(tmp_path / "run/samples.jsonl")
    tested = {sample["prompt"] for sample in samples if sample["split"] == "test"}
    assert tested and tested <= {row["prompt"] for row in rows}
    assert 0 <= report["after"]["reward"] <= 1 and "random" in report["baselines"]


@pytest.mark.usefixtures("few_rows")
def test_eval_json_has_the_step_of_the_best_controller(tmp_path):
    def step_scored():
        call("reinforce", tmp_path, "mode=eval")
        return json.loads((tmp_path / "eval.json").read_text())["step"]

    run("reinforce", tmp_path, "lr=1e-30")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["step"], report["best_step"], step_scored()) == (4, 0, 0)
    (tmp_path / "report.json").unlink()  # as if it had been cut off before it wrote final/
    assert step_scored() == 0
