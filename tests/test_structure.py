"""The promises made to a reader: each loss pastes, and the docs match the code."""

import ast
import importlib
import inspect
import math
import re
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SCRIPTS, finish

from plainloop.plumbing import settings
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import launch


def pasted(script):
    """The script's first function, run with nothing but torch and F in scope."""
    tree = ast.parse((ROOT / f"{script}.py").read_text())
    first = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    assert first.name.endswith("_loss")
    scope = {"torch": torch, "F": F}
    exec(ast.unparse(first), scope)
    return scope[first.name]


def test_grpo_loss_by_hand():
    ratios = torch.tensor([[1.0, 1.5, 0.5], [1.5, 0.5, 9.0]])
    logp, mask = ratios.log().requires_grad_(), torch.tensor([[True] * 3, [True, True, False]])
    loss, _, clipped = pasted("grpo")(
        logp, torch.zeros(2, 3), None, torch.tensor([2.0, -1.0]), mask, 0, 0.2, 0.28
    )
    assert loss.tolist() == pytest.approx([-2 * (1 + 1.28 + 0.5), 1.5 + 0.8])
    assert clipped.tolist() == [1, 1]
    loss.sum().backward()
    assert logp.grad.flatten().tolist() == pytest.approx([-2, 0, -1, 1.5, 0, 0])


def test_grpo_kl_and_sequence_ratio_by_hand():
    loss_of, mask, zeros = pasted("grpo"), torch.ones(1, 2, dtype=torch.bool), torch.zeros(1, 2)
    logp = zeros.clone().requires_grad_()
    loss, kl, _ = loss_of(logp, zeros, torch.tensor([[math.log(2), 0]]), torch.zeros(1), mask, 0.5)
    loss.backward()
    assert (kl.item(), loss.item()) == pytest.approx((1 - math.log(2), (1 - math.log(2)) / 2))
    assert logp.grad[0].tolist() == pytest.approx([-0.5, 0])
    logp = (
        torch.tensor([[4.0, 0.3025]]).log().requires_grad_()
    )  # geometric mean 1.1, though each token is out of range
    loss = loss_of(logp, zeros, None, torch.ones(1), mask, sequence_ratio=True)[0]
    loss.backward()
    assert [loss.item(), *logp.grad[0].tolist()] == pytest.approx([-2.2, -1.1, -1.1])


@pytest.mark.parametrize(
    ("options", "value", "gradient"),
    [
        ({}, math.log(1 + math.exp(-1.5)), [-0.5 / (1 + math.exp(1.5)), 0.5 / (1 + math.exp(1.5))]),
        ({"kind": "hinge", "beta": 0.1}, 0.7, [-0.1, 0.1]),
        ({"kind": "ipo", "beta": 0.25}, 1.0, [-1.0, 0.5]),  # h = 1/2 + 2/4
        ({"kind": "hinge", "length_normalize": True}, 0.5, [-0.25, 0.125]),
        ({"kind": "hinge", "nll_weight": 3}, 6.0, [-1.5, 0]),
        (
            {"label_smoothing": 0.1},
            0.201413 + 0.15,
            [-0.5 * (0.182426 - 0.1), 0.5 * (0.182426 - 0.1)],
        ),
    ],
)
def test_dpo_loss_by_hand(options, value, gradient):
    logp = torch.tensor([[-4.0, -9.0]], requires_grad=True)
    loss, _ = pasted("lm_dpo")(
        logp, torch.tensor([[-5.0, -7.0]]), torch.tensor([[2, 4]]), **{"beta": 0.5} | options
    )
    loss.backward()
    assert [loss.item(), *logp.grad[0].tolist()] == pytest.approx([value, *gradient], abs=1e-5)


def test_flow_dpo_loss_by_hand():
    velocity = torch.tensor(
        [[[1.0, 0.0], [2.0, 0.0]]], requires_grad=True
    )  # errors 0.5 and 2; the reference's are 1
    loss, margin, errors = pasted("flow_dpo")(
        velocity, torch.ones(1, 2, 2), torch.zeros(1, 2, 2), 2.0, 0.4
    )
    loss.backward()
    slope = 1 / (1 + math.exp(1.5))
    assert (margin.item(), errors.tolist()) == (1.5, [[0.5, 2.0]])
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-1.5)) + 0.4 * 0.75)
    assert velocity.grad.flatten().tolist() == pytest.approx([slope, -0.2, -2 * slope + 0.2, -0.2])


def test_reinforce_loss_by_hand():
    logp, entropy = (
        torch.tensor([-1.0, -2.0], requires_grad=True),
        torch.tensor([0.5, 1.0], requires_grad=True),
    )
    loss = pasted("reinforce")(logp, entropy, torch.tensor([0.75, -1.25]), 0.1)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.7, -2.6])
    assert [*logp.grad.tolist(), *entropy.grad.tolist()] == pytest.approx([-0.75, 1.25, -0.1, -0.1])


def test_sft_and_flow_grpo_losses_paste():
    logp = torch.tensor([[-1.0, -3.0]])
    assert pasted("sft")(logp, torch.tensor([[False, True]]), 2) == 1.5
    assert pasted("flow_grpo")(logp[0], logp[0], logp[0], -logp[0], 1.0)[0].tolist() == [2, 6]


def test_the_distributed_helpers_are_identical():
    for name in ("init_distributed", "sync_gradients"):
        assert (
            len({inspect.getsource(getattr(importlib.import_module(s), name)) for s in SCRIPTS})
            == 1
        )


IN_MODELS = "attention decoder fast_path kv_cache logprobs lora memory rows sampler sampling_copy"
CORE = ["common", *(f"models.{name}" for name in f"{IN_MODELS} sizes soap".split())]
FLOORS = ["plumbing", "models", "inputs", "tasks"]  # from the bottom; then the scripts
SOURCES = [
    *(ROOT / f"{name}.py" for name in ["common", *SCRIPTS]),
    *(p for f in FLOORS for p in (ROOT / f).rglob("*.py")),
]


def imported(source):
    """Every dotted name that the code imports, at any depth."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            parts = ["models" if node.level else "", node.module]  # only the core imports so
            names += [".".join(filter(None, [*parts, alias.name])) for alias in node.names]
    return [name.removeprefix("plainloop.") for name in names]


def floor_of(name):
    """None for a name from outside the project."""
    if f"{name}.".startswith(tuple(f"{module}." for module in CORE)):
        return -1  # below them all
    if f"{name}.".startswith("tasks.answers."):  # no task: the built-in rewards, which inputs/ uses
        return FLOORS.index("inputs")
    for floor, package in enumerate(FLOORS):
        if f"{name}.".startswith(f"{package}."):
            return floor
    return len(FLOORS) if (ROOT / f"{name.split('.')[0]}.py").exists() else None


def upward_imports(module, source):
    highest = min(floor_of(module), len(FLOORS) - 1)  # no script imports another
    ours = [name for name in imported(source) if floor_of(name) is not None]
    return [name for name in ours if floor_of(name) > highest]


def test_each_floor_imports_only_those_below_it():
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        assert upward_imports(module, path.read_text()) == [], module


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("models.loading", "def f():\n    from tasks import sums"),
        ("plumbing.run", "from plainloop.models import loading"),
        ("models.sampler", "from . import cpu"),
        ("common", "from plumbing.messages import say"),
        ("common", "from plainloop.inputs.row import Row"),
        ("inputs.rewards", "from tasks import sums"),
        ("flow_dpo", "import grpo"),
    ],
)
def test_an_upward_import_is_noticed(module, line):
    assert len(upward_imports(module, line)) == 1


def test_only_the_six_packages_are_imported_and_nothing_is_unpickled_or_executed():
    six = {"torch", "numpy", "tqdm", "yaml", "soundfile", "safetensors"}
    assert len((ROOT / "requirements.txt").read_text().split()) == len(six)
    for path in [*SOURCES, *ROOT.glob("__*.py")]:
        source = path.read_text()
        outside = {name.split(".")[0] for name in imported(source) if floor_of(name) is None}
        assert outside - six <= sys.stdlib_module_names - {"pickle", "subprocess"}, path
        unsafe = r"torch\.(load|save)\(|(?<![\w.])(eval|exec)\(|_object(_list)?\("
        assert not re.search(unsafe, source), path


@pytest.mark.slow
def test_lora_and_soap_work_when_copied_alone(tmp_path):
    for name in ("lora.py", "soap.py"):
        shutil.copy(ROOT / "models" / name, tmp_path)
    program = """
import torch, lora, soap
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.randn(32, 4)
lora.add_lora(model, 4, 8)
optimizer = soap.SOAP(soap.param_groups(model), lr=0.02)
for _ in range(300):
    loss = (model(x) - x - model[0].base.bias).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
lora.save_adapter(model, "adapter")
print(loss.item())
"""
    assert float(finish([sys.executable, "-c", program], cwd=tmp_path).stdout) < 0.01
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_docs_list_every_key(script, monkeypatch, capsys):
    module, docs = importlib.import_module(script), (ROOT / "docs/config.md").read_text()
    monkeypatch.setattr(sys, "argv", [f"{script}.py", "--help"])
    launch(module.main, module.Config)
    shown = capsys.readouterr().out
    for key, default, meaning in settings.describe(module.Config):
        assert f"{key}={default}" in shown and meaning and meaning in shown
        assert f"| `{key}` | `{default}` | {meaning} |" in docs


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load(path, tmp_path):
    script = next(script for script in SCRIPTS if path.stem.startswith(script))
    assert (
        load_config(
            importlib.import_module(script).Config, [str(path), f"out_dir={tmp_path}"]
        ).steps
        > 1
    )
    assert f"{script}.py configs/{path.name}" in path.read_text()


def test_the_story_configs_differ_only_in_pairing_and_weighting():
    texts = [
        (ROOT / f"configs/lm_dpo_{name}.yaml").read_text()
        for name in ("plain", "weighted", "divpo")
    ]
    rest = [settings.parse_yaml(text) | {"pairing": "", "weighting": ""} for text in texts]
    assert rest[0] == rest[1] == rest[2]


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.slow
def test_the_core_trains_when_pasted_into_an_empty_project(tmp_path):
    shutil.copy(ROOT / "common.py", tmp_path)
    shutil.copytree(ROOT / "models", tmp_path / "models")
    shutil.copy(ROOT / "docs/examples/pasted_core.py", tmp_path)
    program = "import runpy, sys; sys.modules['plainloop'] = None; runpy.run_path('pasted_core.py')"
    shown = finish([sys.executable, "-c", program], cwd=tmp_path).stdout
    first, *_, last = map(float, re.findall(r"reward (\S+)", shown))
    assert first < 0.3 and last > 0.8
