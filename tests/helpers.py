"""Ways to run the real scripts, small: in this process, or as processes of their own."""

import importlib
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from forks import TORCHRUN, forked

import flow_dpo
import reinforce
import sft
from plainloop import common
from plainloop.inputs import file_formats
from plainloop.inputs.calls import Session
from plainloop.inputs.column_layouts import in_form, prompt_layout
from plainloop.inputs.row import Row
from plainloop.models import sampler
from plainloop.models.audio import sampler as flow
from plainloop.models.decoder import LM
from plainloop.models.messages import UserError
from plainloop.plumbing import plugins
from plainloop.plumbing.audio import AudioJob
from plainloop.plumbing.config import load_config
from plainloop.plumbing.language import LanguageJob
from plainloop.plumbing.launch import run_main
from plainloop.plumbing.pairs import PairJob
from plainloop.plumbing.problems import ProblemJob

ROOT = Path(__file__).resolve().parents[1]
REWARDED = ["grpo", "lm_dpo", "flow_dpo", "flow_grpo", "reinforce"]
SCRIPTS = ["sft", *REWARDED, "distill", "reward_model", "kto"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGPROBS = LM.logprobs  # a test may patch it
CPU = torch.device("cpu")
VARIED = f"rewards={{{ROOT}/tests/rewards.py:varied: 1}}"
SMALL = {
    "sft": "sft_char width=16 layers=1 rows_per_step=5 max_new_tokens=4 lr_warmup=0 lr_decay=none",
    "grpo": "grpo_char width=16 layers=1 prompts_per_step=2 group_size=4 max_new_tokens=8",
    "lm_dpo": "lm_dpo_weighted width=16 layers=1 pairs_per_step=5 max_new_tokens=8 pool_size=4",
    "kto": "kto_char width=16 layers=1 rows_per_step=5 max_new_tokens=8 pool_size=4",
    "reward_model": "reward_model_char width=16 layers=1 pairs_per_step=5 max_new_tokens=8",
    "distill": "distill_char width=16 layers=1 prompts_per_step=5 max_new_tokens=8 lr_decay=none",
    "flow_dpo": "flow_dpo_online prompts_per_step=2 group_size=3 euler_steps=2 eval_euler_steps=2",
    "flow_grpo": "flow_grpo_tiny prompts_per_step=2 group_size=3 euler_steps=3 eval_euler_steps=2",
    "reinforce": "reinforce_char width=16 prompts_per_step=2 group_size=4 max_new_tokens=4",
}
EVERY = "steps=4 warm_steps=12 warm_batch=8 eval_size=2 eval_every=2 save_every=2 device=cpu"
SMALL = {script: f"{words} {EVERY}".split() for script, words in SMALL.items()}
SMALL["grpo"] += [VARIED]
SMALL["lm_dpo"] += [VARIED, "quality_gate=null"]
SMALL["kto"] += [VARIED]
SMALL["reward_model"] += [VARIED, "lr_decay=none"]
SMALL["distill"] += [f"teacher={ROOT}/tests/released/ea382a5/sft/run/final"]
SMALL["flow_dpo"] += ["min_gap=0", "draws_per_pair=2", "ema_every=2"]
SMALL["flow_grpo"] += ["ema_every=2"]
SMALL["reinforce"] += [VARIED, "search_chains=5", "search_problems=4"]


def arguments(script, out_dir, *overrides):
    """The small settings for a script, with later values of a key winning."""
    config, *words = SMALL[script]
    return [
        config,
        *{
            w.split("=")[0]: w for w in [*words, f"out_dir={out_dir}", *map(str, overrides)]
        }.values(),
    ]


def call(script, *argv):
    module = importlib.import_module(script)
    cfg = load_config(module.Config, list(map(str, argv)))
    try:
        run_main(module.main, cfg)
    finally:
        plugins.forget()
    return cfg


def run(script, out_dir, *overrides):
    return call(script, *arguments(script, out_dir, *overrides))


def job_of(cfg):
    """What a script's main would make of this config."""
    kinds = {"grpo": ProblemJob, "lm_dpo": PairJob, "kto": PairJob, "reward_model": PairJob}
    kinds |= {"flow_dpo": AudioJob, "flow_grpo": AudioJob, "reinforce": reinforce.ControllerJob}
    return kinds.get(type(cfg).__module__, LanguageJob)(cfg, CPU)


def chats_of(cfg):
    """sft.py's rows."""
    return sft.read_chats(cfg, job_of(cfg))


def above_the_line(script):
    """The part of a script that can be pasted: all that comes before its command line."""
    algorithm, _ = (ROOT / f"{script}.py").read_text().split("# " + "=" * 98)
    return algorithm


def refusal(function, *args):
    """The message of the UserError that the call must raise."""
    with pytest.raises(UserError) as caught:
        function(*args)
    return str(caught.value)


def data_of(rows):
    """A stand-in for a script's Data, for `Rewards`."""
    keys = SimpleNamespace(predates_row_rules=False)
    return SimpleNamespace(
        examples=rows, spaced=lambda about: rows, drop=lambda why: None, keys=keys
    )


def idle_run(script, out_dir, *overrides):
    """A run whose rewards are all tied, so that it takes its steps and then fails."""
    assert "made no update" in refusal(run, script, out_dir, *overrides)


def read_rows(*args, **options):
    return list(file_formats.read_rows(*args, **options))


def laid_out(rows, layouts=prompt_layout):
    """The rows as one file's, in TRL's form."""
    return in_form([Row(row, f"line {n}") for n, row in enumerate(rows, start=1)], layouts)


def command(script, out_dir, *overrides, ranks=0):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    start = [sys.executable, *torchrun] if ranks else [sys.executable]
    return [*start, str(ROOT / f"{script}.py"), *arguments(script, out_dir, *overrides)]


def run_on(ranks, script, out_dir, *overrides, code=0):
    """`run`, under a torchrun whose ranks are forked."""
    job = command(script, out_dir, *overrides)[1:]
    return forked([*TORCHRUN, "--standalone", f"--nproc_per_node={ranks}", *job], code=code)


def finish(words, code=0, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == code, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def logged(folder, key, split="train"):
    return [line[key] for line in lines(folder / "metrics.jsonl") if line["split"] == split]


def outcome(folder):
    """What the same run must repeat: final/ to the byte, and the logs apart from timings."""
    logs = {str(p.relative_to(folder)): lines(p) for p in folder.rglob("*.jsonl")}
    logs["metrics.jsonl"] = [
        {k: v for k, v in line.items() if "seconds" not in k} for line in logs["metrics.jsonl"]
    ]
    final = {path.name: path.read_bytes() for path in (folder / "final").iterdir()}
    return logs | final | json.loads((folder / "report.json").read_text())


def gradients(monkeypatch, script, *argv):
    """Run a script, and return each update's gradient before clipping, by parameter name."""
    module, seen, names = importlib.import_module(script), [], {}
    sync, make = module.sync_gradients, common.make_optimizer

    def record(params):
        sync(params)
        seen.append({names[p]: p.grad.clone() for p in params})

    with monkeypatch.context() as patch:
        patch.setattr(module, "sync_gradients", record)
        patch.setattr(
            common,
            "make_optimizer",
            lambda c, m: names.update((p, n) for n, p in m.named_parameters()) or make(c, m),
        )
        call(script, *argv)
    return seen


def replay(monkeypatch, reply_to, sampled=None):
    """Make the sampler write reply_to(row number, prompt), with the model's own log p."""

    def generate(model, tokenizer, prompts, *_, temperature, **options):
        ids = [reply_to(n, prompt) for n, prompt in enumerate(prompts)]
        rows = zip(prompts, ids, LOGPROBS(model, prompts, ids, temperature).tolist(), strict=True)
        completions = [sampler.completion(tokenizer, *row, row[2]) for row in rows]
        for completion in completions:
            completion.sampled = sampled or completion.sampled
        return completions

    monkeypatch.setattr(sampler, "generate", generate)


def assert_same_gradient(a, b, tolerance=1e-4):
    assert a.keys() == b.keys()
    a, b = (torch.cat([grads[name].flatten() for name in sorted(grads)]) for grads in (a, b))
    assert b.norm() > 0
    assert (a - b).norm() <= tolerance * b.norm()


def randomise(model, std=0.1, only=""):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, p in model.named_parameters():
            if only in name:
                p.add_(std * torch.randn(p.shape, generator=generator))
    return model


def logits_of(model, ids):
    """After each token of `ids` (1, T), as transformers gives them: (T, V)."""
    first, *rest = ids[0].tolist()
    return model.head(model.read([[first]], [[*rest, 0]]))


def trl_templates():
    """The chat templates of real models, which TRL ships."""
    return Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")


def with_template(model, name, parent):
    """A folder with a model's small files, and one of TRL's templates."""
    folder = parent / name
    folder.mkdir(exist_ok=True)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model / file, folder / file)
    shutil.copyfile(trl_templates() / f"{name}.jinja", folder / "chat_template.jinja")
    return folder


def tool_session(functions, stop, tokenizer):
    return Session(SimpleNamespace(TOOLS=functions, TOOL_STOP=stop), tokenizer)


@torch.no_grad()
def euler(model, prompts, x, guidance, steps):
    model.compute_dtype = torch.float32
    return flow_dpo.euler(
        flow.guided_velocity(model, prompts, guidance), x, flow.time_grid(model, steps)
    )


def prompt_ids(tokenizer, prompt, system="", chat="auto", **arguments):
    prompt = tokenizer.prepare(prompt, system, chat)
    return tokenizer.prompt_ids(prompt, arguments)
