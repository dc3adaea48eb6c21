"""The teacher of distill.py: a second model in the run, frozen, and held to its weights."""

from typing import Any

from plainloop.models import hub, loading
from plainloop.models.decoder import LM
from plainloop.models.messages import UserError, warn
from plainloop.models.tiny import TinyKeys
from plainloop.plumbing.language import LanguageJob, LMConfig
from plainloop.plumbing.origin import Origin

IN_RECORD = {"model": "teacher", "adapter": "teacher's adapter"}  # its names in run.json


def origin_of(cfg: LMConfig, name: str) -> Origin:
    if not name:
        raise UserError("teacher must name a model: a folder or a hub id")
    return Origin(name, "", cfg.run_folder, kept_as="teacher")


def teacher_fingerprints(cfg: LMConfig, name: str) -> dict[str, Any]:
    if cfg.mode in ("sample", "export"):  # nothing reads it, so it may be gone
        recorded = cfg.run_folder.record().get("bases", {})
        return {key: recorded[key] for key in IN_RECORD.values() if key in recorded}
    origin = origin_of(cfg, name)
    with hub.named_by("teacher"):
        return {IN_RECORD[key]: base for key, base in origin.fingerprints().items()}


def check_teacher(job: LanguageJob, name: str) -> None:
    """The teacher must read the student's token ids. Rows are held to the shorter context."""
    origin = origin_of(job.cfg, name)
    ours = job.tokenizer
    with hub.named_by("teacher"):
        _, theirs = job.inspect(origin, TinyKeys())
        its_system_prompt = origin.prompt_keys().get("system_prompt", "")
    if its_system_prompt not in ("", job.cfg.system_prompt):
        warn("the teacher reads the student's prompts, and not its own system_prompt")
    if list(ours.vocabulary) != list(theirs.vocabulary)[: ours.size]:
        raise UserError(
            f"teacher: {name} gives its tokens other ids than {job.cfg.model} does. "
            "Take two models with one tokenizer, or run sft.py on the teacher's replies"
        )
    ours.context = min(ours.context, theirs.context)


def load_teacher(job: LanguageJob, name: str) -> LM:
    with hub.named_by("teacher"):
        base, adapter = job.made(origin_of(job.cfg, name), TinyKeys())
        return loading.load_model(
            base, job.device, adapter=adapter, dtype=job.cfg.dtype, only_scores=True
        )
