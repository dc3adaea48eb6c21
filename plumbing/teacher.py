"""The teacher of distill.py: a second model in the run, frozen, and held to its weights."""

from typing import Any

from plainloop.models import hub, loading
from plainloop.models.decoder import LM
from plainloop.models.messages import UserError
from plainloop.models.ranks import rank
from plainloop.models.tiny import TinyKeys
from plainloop.plumbing.language import LanguageJob, LMConfig
from plainloop.plumbing.origin import Origin

IN_RECORD = {"model": "teacher", "adapter": "teacher's adapter"}  # its names in run.json
SHARED_KEYS = ["chat", "system_prompt", "prompt_template", "chat_template_kwargs"]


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


def check_teacher(job: LanguageJob, name: str) -> list[int]:
    """The teacher must read the student's prompts and token ids. Returns its end tokens.

    Rows are held to the shorter context, and the student stops at the teacher's end tokens too.
    """
    origin = origin_of(job.cfg, name)
    ours = job.tokenizer
    with hub.named_by("teacher"):
        _, theirs = job.inspect(origin, TinyKeys())
        if not job.folder.has_run():
            origin.check_base()
            refuse_other_prompts(job.cfg, name, origin.prompt_keys())
    if list(ours.vocabulary) != list(theirs.vocabulary)[: ours.size]:
        raise UserError(
            f"teacher: {name} gives its tokens other ids than {job.cfg.model} does. "
            "Take two models with one tokenizer, or run sft.py on the teacher's replies"
        )
    ours.context = min(ours.context, theirs.context)
    stop_also_at(job, theirs.eos_ids)
    return theirs.eos_ids


def refuse_other_prompts(cfg: LMConfig, name: str, trained: dict[str, Any]) -> None:
    """On prompts of another form it is not the model that was trained, unless that is meant."""
    for key in SHARED_KEYS:
        if key in trained and trained[key] != vars(cfg)[key] and key not in cfg.given_keys:
            raise UserError(
                f"{name} was trained with {key}={trained[key]!r}, but it will read the student's "
                f"prompts. Set {key} for both: to that, or to another value if you mean it"
            )


def stop_also_at(job: LanguageJob, ends: list[int]) -> None:
    ours = job.tokenizer
    ours.eos_ids = list(dict.fromkeys(ours.eos_ids + [end for end in ends if end < ours.size]))


def stop_as_trained(job: LanguageJob) -> None:
    """For the modes that read no teacher."""
    stop_also_at(job, job.folder.record().get("end_tokens", []))


def load_teacher(job: LanguageJob, name: str) -> LM:
    if job.cfg.mode == "train" and rank() == 0:
        job.folder.note(end_tokens=job.tokenizer.eos_ids)
    origin = origin_of(job.cfg, name)
    with hub.named_by("teacher"):
        base, adapter = job.made(origin, TinyKeys())
        return loading.load_model(
            base,
            job.device,
            adapter=adapter,
            dtype=job.cfg.dtype,
            only_scores=True,
            quantised=origin.quantize_keys(),
        )
