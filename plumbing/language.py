"""The job of a script that reads a language model: its keys, and the weights it loads and saves."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from plainloop.common import Record, averages, standard_errors
from plainloop.inputs import classifier
from plainloop.inputs.column_templates import ColumnKeys
from plainloop.inputs.dataset import Data, Reader
from plainloop.inputs.encoding import Encoder, PromptKeys
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models import (
    checkpoints,
    disk,
    fast_path,
    hub,
    loading,
    saving,
    template_files,
    tiny,
    transformers_loading,
)
from plainloop.models.batching import PassKeys
from plainloop.models.decoder import LM
from plainloop.models.disk import read_json
from plainloop.models.key_types import Free, Names, Shaping, Template, Weights
from plainloop.models.loading import TuningKeys
from plainloop.models.messages import UserError, say, warn
from plainloop.models.ranks import rank
from plainloop.models.tiny import TinyKeys
from plainloop.models.tokenizer import Tokenizer
from plainloop.plumbing import model_checks, results, run_template
from plainloop.plumbing.job import Job
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.origin import Origin
from plainloop.plumbing.run import ManagedRun
from plainloop.plumbing.settings import field_types
from plainloop.plumbing.verdict import Score

STEPS_WORTH_COMPILING = 100  # compiling takes about half a minute


@dataclass
class LMConfig(PassKeys, PromptKeys, TinyKeys, RunConfig):
    """The keys of every script that reads a language model."""

    # transformer or lstm (tiny, made on the spot), a folder, or a hub id, perhaps as NAME@REVISION
    model: Weights = "transformer"
    # a peft LoRA adapter to start from; it brings its own rank, alpha and targets
    adapter: Weights = ""
    # a .jinja file, or a model whose chat template to use; it is saved with the result
    chat_template: Shaping[Template] = ""
    answer_column: Shaping[str] = ""  # the column that holds the answer, with dots for nesting
    # torch.compile; auto is true on CUDA in a run of 100 steps or more. false also turns off the
    # sampler's CUDA graphs
    compile: Free[Literal["auto", "true", "false"]] = "auto"

    # A script sets this. It is no key.
    lr_with_lora = 0.0  # the default lr when lora_rank is above 0, if that is another

    @property
    def origin(self) -> Origin:
        return Origin(self.model, self.adapter, self.run_folder)

    @property
    def compile_setting(self) -> str:
        return self.compile

    @property
    def scores_replies(self) -> bool:
        """Does the command ask what `rewards` make of the model's replies?

        A run's own rewards do not ask that. They may only have ranked the replies of its rows.
        """
        is_asked = "rewards" in self.typed_keys or not self.run_folder.has_run()
        return self.mode == "eval" and bool(self.rewards) and is_asked and not self.gives_scores

    def starting_names(self) -> list[str]:
        return [name for name in (self.model, self.adapter) if name]

    def starting_weights(self) -> dict[str, Any]:
        return self.origin.fingerprints()

    @classmethod
    def tiny_defaults(cls) -> dict[str, Any]:
        has_max_length = "max_length" in field_types(cls)
        return super().tiny_defaults() | ({"max_length": 1024} if has_max_length else {})

    def brought_keys(self) -> dict[str, Any]:
        """The keys of the starting model, but for those that would undo another key of the run."""
        keys = self.origin.prompt_keys() | self.origin.quantize_keys()
        if not self.run_folder.has_chain_rules():
            return keys
        if self.answer_column:
            keys.pop("completion_template", None)
        if self.chat_template_kwargs and keys.get("chat") == "false":
            del keys["chat"]
        ignored = set(map(str.lower, self.ignore_columns))
        for key in keys.keys() & {"prompt_template", "completion_template"}:
            if ignored.intersection(map(str.lower, ColumnKeys(keys[key]).columns())):
                del keys[key]
        return keys

    def job_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        is_tiny = self.origin.is_tiny
        with contextlib.suppress(UserError):  # loading the tokenizer will say what is wrong
            base, adapter = self.origin.sources()
            is_tiny = is_tiny or (hub.find(base) / "char_tokenizer.json").exists()
            defaults |= self.brought_keys()
            if adapter and "lora_rank" not in given:  # go on training it
                saved = read_json(hub.find(adapter, "adapter") / "adapter_config.json")
                defaults["lora_rank"] = saved.get("r", 1)

        if self.lr_with_lora and (defaults | given).get("lora_rank"):
            defaults["lr"] = self.lr_with_lora
        if "steps" in given or not self.data:
            defaults["epochs"] = 0.0
        if is_tiny:
            defaults |= self.tiny_defaults()
        return {key: value for key, value in defaults.items() if key in vars(self)}


class LanguageJob(Job):
    cfg: LMConfig

    def __init__(self, cfg: LMConfig, device: torch.device) -> None:
        super().__init__(cfg, device)
        self.origin = cfg.origin
        self.tuning = None  # a script without these keys leaves the language model frozen
        if isinstance(cfg, TuningKeys):
            own = {key.name: vars(cfg)[key.name] for key in dataclasses.fields(TuningKeys)}
            self.tuning = TuningKeys(**own)
            self.tuning.shard &= cfg.mode == "train"

        for key, value in cfg.brought_keys().items():
            if vars(cfg).get(key) == value:
                say(f"keeping the {key} that {cfg.adapter or cfg.model} was trained with")
        if self.tuning and not self.folder.has_run():
            self.check_adapter(self.tuning)
        self.template = run_template.source_of(cfg.chat_template, self.folder)
        self.model_config, self.tokenizer = self.inspect(
            self.origin, cfg, self.tuning, self.template
        )
        if self.template:
            template_files.check_template(self.tokenizer)
        if self.tuning and self.tuning.shard:
            _, adapter = self.origin.sources()
            model_checks.check_sharding(self.model_config, self.tuning, adapter, cfg.optimizer)
        if cfg.chat == "true" and not self.tokenizer.template:
            raise UserError(f"chat is true, but {cfg.model} has no chat template")
        if cfg.warm_steps and not self.origin.is_tiny and cfg.mode == "train":
            warn(
                f"warm_steps only makes a tiny model, so {cfg.model} gets none. "
                "To teach it your examples first, run sft.py and start from that run's final/"
            )

    def check_adapter(self, tuning: TuningKeys) -> None:
        """Can the adapter that a new run starts from be trained as the keys say?"""
        cfg = self.cfg
        _, adapter = self.origin.sources()
        if adapter and tuning.lora_rank > 0:
            model_checks.check_lora_keys(tuning, adapter, cfg.typed_keys, cfg.given_keys)
        elif adapter and tuning.quantize == "nf4" and "quantize" not in cfg.given_keys:
            raise UserError(
                f"lora_rank=0 trains every weight, but {adapter} was trained with quantize=nf4. "
                "Merge it with mode=export, and start from the export"
            )

    def inspect(
        self,
        origin: Origin,
        tiny_keys: TinyKeys,
        tuning: TuningKeys | None = None,
        template: str = "",
    ) -> tuple[dict[str, Any], Tokenizer]:
        """A model's config.json and its tokenizer, after every check that needs no weights."""
        base, adapter = origin.sources()
        adapter_settings = model_checks.adapter_settings(adapter)
        tokenizer: Tokenizer
        if base in tiny.DEFAULTS:
            config = tiny.new_config(base, tiny_keys, self.task)
            tokenizer = tiny.new_tokenizer(self.task)
        else:
            config = loading.read_config(base, adapter)
            tokenizer = loading.load_tokenizer(base, adapter, self.folder.started(), template)
        if not self.cfg.gives_scores:
            model_checks.refuse_classifier(origin.model, config, adapter_settings)
        model_checks.check_4_bits(base, config, tuning, origin.is_tiny)
        return config, tokenizer

    @property
    def is_in_4_bits(self) -> bool:
        is_quantised_here = self.tuning is not None and self.tuning.quantize == "nf4"
        return is_quantised_here or transformers_loading.is_4bit(self.model_config)

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.cfg, self.tokenizer, self.cfg.max_length, self.cfg.max_new_tokens)

    def read(self, reader: Reader, test_data: Names | None = None) -> Data:
        if self.tokenizer.template:
            reader.is_formatted = self.tokenizer.is_formatted
        return super().read(reader, test_data)

    def show_first_row(self, rows: Sequence[Row], otherwise: str = "the sampled reply") -> None:
        if self.cfg.mode == "train":
            self.encoder.show(rows, otherwise)

    def rewards(self, **options: Any) -> Rewards:
        return super().rewards(load_classifier=self.load_classifier, **options)

    def rewards_for(self, problems: Data) -> Rewards:
        """The same for other rows than the script's own."""
        problems.examples = rows = list(problems.held_out)
        return Rewards(self.cfg, self.task, problems, rows, load_classifier=self.load_classifier)

    def load_classifier(self, name: str) -> Any:
        """A reward model is named as `model` is, and perhaps with a #LABEL."""
        cfg = self.cfg
        source, mark, label = name.partition("#")
        origin = Origin(source, "", self.folder)
        source = self.folder.as_it_was(source)
        with hub.named_by("rewards"):
            base, adapter = hub.base_and_adapter(source)
            results.refuse_changed_base(adapter, base)
            trained = origin.trained_keys()
        return classifier.as_reward(source + mark + label, cfg, self.device, cfg.dtype, trained)

    def start_run(self, model: nn.Module, *args: Any, **options: Any) -> ManagedRun:
        run = super().start_run(model, *args, **options)
        is_worth_it = self.cfg.steps >= STEPS_WORTH_COMPILING and next(model.parameters()).is_cuda
        if self.cfg.compile == "auto" and is_worth_it:
            fast_path.start_compiling()
        return run

    def report(self, metrics: Record, samples: Sequence[Record]) -> Record:
        """If the command named rewards, they judge the model, whatever the script's score is."""
        if self.cfg.scores_replies and self.scores[0].metric != "reward":
            self.scores = [Score("reward"), *self.scores]
            metrics = averages(samples) | standard_errors(samples, None) | metrics
        return super().report(metrics, samples)

    # ----------------------------------------------------------------------------------------------
    # Weights

    def starting_model(self) -> LM:
        """The model as it is at step 0."""
        self.origin.check_weights()
        return self.load(*self.made(self.origin, self.cfg))

    def trained_model(self) -> LM:
        """The one that `weights` asks for. For final/, an unfinished run gives its checkpoint."""
        if self.cfg.result == "base":
            return self.starting_model()
        result = self.folder / self.cfg.result
        if not self.folder.has_result():
            model = self.starting_model()
            self.folder.load_unfinished(checkpoints.trainable(model))
            return model
        if (result / "config.json").exists():  # whole weights, which need no base
            return self.load(str(result), "")
        self.origin.check_weights()
        base, _ = self.origin.sources()  # the base may have moved since final/ wrote down its place
        return self.load(base, str(result))

    def made(self, origin: Origin, tiny_keys: TinyKeys) -> tuple[str, str]:
        """`origin.sources()`, after the warm start of a tiny model that has had none yet."""
        cfg = self.cfg
        base, adapter = origin.sources()
        if base not in tiny.DEFAULTS:
            return base, adapter
        cached = tiny.warm_started(base, tiny_keys, self.task, cfg.task_args, cfg.seed)
        self.keep_copy(cached, origin.kept_as)
        return str(cached), adapter

    def load(self, base: str, adapter: str) -> LM:
        cfg = self.cfg
        return loading.load_model(
            base,
            self.device,
            self.tuning,
            adapter,
            dtype=cfg.dtype,
            seed=cfg.seed,
            with_score=cfg.gives_scores,
            exact=cfg.mode == "export",
            checkpoints=self.folder.checkpoints().values(),
            quantised=None if self.tuning else self.origin.quantize_keys(),
        )

    def write_weights(self, model: Any, name: str) -> None:
        """final/ and best/ hold the adapter, if there is one. export/ holds whole weights."""
        cfg = self.cfg
        if rank() > 0:
            saving.send_parts(model)
            return
        base, adapter = self.origin.sources()
        base = results.as_it_was(self.folder.path, base)  # also before the first checkpoint
        base_as = ""
        if self.origin.is_tiny:
            base = str(self.folder / "base")
            base_as = "../base"  # a relative path lets the run's folder move as a whole
        merged = name.startswith("export")
        dtype = cfg.export_dtype if merged else "float32"
        with self.folder.writing(name) as folder:
            options: dict[str, Any] = {"merged": merged, "dtype": dtype, "base_as": base_as}
            saving.save_model(model, self.tokenizer, folder, base, adapter, **options)
            if self.template:
                template_files.write_template(folder, self.template)
            # An export is for publishing, so it gets none of the user's text.
            carried = ["chat"] if merged else hub.PROMPT_KEYS + hub.QUANTIZE_KEYS
            keys = {key: vars(cfg)[key] for key in carried if key in vars(cfg)}
            disk.write_json(folder / hub.PROMPT_FILE, keys)
