"""The job of a flow script: its keys, its prompts, and which weights it loads and saves."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from plainloop.common import FlowKeys, Record, gather
from plainloop.inputs.captions import caption_layout, check_words
from plainloop.inputs.dataset import A_FEW, Data, DataKeys, Reader
from plainloop.inputs.locations import each, is_captioned
from plainloop.models import checkpoints, hub, lora, tensor_files
from plainloop.models.audio import loading, pipelines
from plainloop.models.audio.average import Average
from plainloop.models.audio.listening import Listener, Round
from plainloop.models.devices import compute_dtype
from plainloop.models.key_types import Code, File, Free, Names, Positive, Sampling, Weights
from plainloop.models.loading import LoRAKeys
from plainloop.models.messages import UserError
from plainloop.models.ranks import rank
from plainloop.plumbing import model_checks
from plainloop.plumbing.job import Job
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.plugins import load_function, users_code
from plainloop.plumbing.run import WAV_LIST


@dataclass
class FlowConfig(FlowKeys, LoRAKeys, loading.TinyFlowKeys, RunConfig):
    """The keys of both flow scripts."""

    # flow or speech (tiny, made on the spot), the folder or hub id of a diffusers pipeline, or your
    # own .py file with a build() function
    model: Code[str] = "flow"
    weights: File = ""  # a safetensors file to load into it; for a pipeline, into its transformer
    adapter: Weights = ""  # a saved LoRA to start from; it brings its own rank, alpha and targets
    clip_seconds: Sampling[Positive] = 10.0  # the length of a pipeline's clips
    # score one sample_batch in a thread while the next is sampled
    overlap_rewards: Free[bool] = False

    makes_audio = True

    @property
    def is_tiny(self) -> bool:
        return self.model in loading.TINY_MODELS

    @property
    def is_pipeline(self) -> bool:
        return not self.is_tiny and not self.model.endswith(".py")

    @property
    def has_adapter(self) -> bool:
        return self.lora_rank > 0 or self.adapter != ""

    def starting_names(self) -> list[str]:
        return [name for name in (self.model, self.weights, self.adapter) if name]

    def starting_weights(self) -> dict[str, Any]:
        files = {}
        if self.is_pipeline:
            files["model"] = sorted(pipelines.find(self.model).glob("*/*.safetensors"))
        if self.adapter:
            files["adapter"] = hub.weight_files(self.run_folder.as_it_was(self.adapter), "adapter")
        return {key: hub.weights_fingerprint(paths) for key, paths in files.items()}


class AudioJob(Job):
    cfg: FlowConfig
    logs = (WAV_LIST,)

    def read_prompts(self) -> tuple[Data, Listener]:
        """The dataset, and the rewards as a listener. Mistakes show here, before a model loads."""
        cfg = self.cfg
        data = self.read(Reader(self.task, caption_layout))
        if cfg.mode == "sample" and not cfg.eval_data:
            data.held_out = data.held_out[:A_FEW]
        self.check_model()
        rewards = self.rewards(inputs=["waveforms", "sample_rate", "evaluating"])
        return data, Listener(rewards.score_audio, self.folder / "audio", cfg.overlap_rewards)

    def data_keys(self, test_data: Names) -> DataKeys:
        """`data` may be a folder with train_metadata.jsonl and test_metadata.jsonl."""
        keys = super().data_keys(test_data)
        names = each(self.cfg.data)
        folders = list(filter(is_captioned, names))
        tests = [Path(folder, "test_metadata.jsonl") for folder in folders]
        keys.names["train"] = [
            f"{name}/train_metadata.jsonl" if name in folders else name for name in names
        ]
        keys.names["eval"] = self.cfg.eval_data or [str(test) for test in tests if test.exists()]
        return keys

    def check_model(self) -> None:
        """Refuse what can be refused before any model is built."""
        cfg = self.cfg
        if cfg.weights and not Path(self.folder.as_it_was(cfg.weights)).is_file():
            raise UserError(f"weights: there is no file {cfg.weights}")
        if cfg.adapter and not self.folder.has_run():
            model_checks.check_lora_keys(cfg, cfg.adapter, cfg.typed_keys, cfg.given_keys)
        if cfg.is_pipeline:
            pipelines.kind_of(cfg.model)
        elif not cfg.is_tiny:
            load_function(f"{cfg.model}:build", "model")
        elif cfg.sample_rate != 16000 and (cfg.model, cfg.sample_rate) != ("flow", 44100):
            raise UserError("sample_rate must be 16000, or for model=flow 44100")
        elif not cfg.weights and getattr(self.task, "TINY_MODEL", cfg.model) != cfg.model:
            raise UserError(f"model: this task's clips warm-start model={self.task.TINY_MODEL}")
        elif not cfg.weights and not hasattr(self.task, "demonstration"):
            raise UserError(
                f"model: {cfg.model} needs `weights`, or a task with a demonstration() to "
                "warm-start on"
            )

    def checked(self, model: Any) -> Any:
        """The model, once the prompts that it cannot follow are dropped from `data`."""
        check_words(model, self.data)
        return model

    def clips_to_play(self) -> Round:
        """For mode=sample: a clip for each prompt, all kept in a new folder."""
        names = (f"sample-{n}" for n in itertools.count(1))
        unused = next(name for name in names if not (self.folder / f"audio/{name}").exists())
        name = gather([unused])[0]  # the first rank's
        prompts = self.data.held_out
        return Round(prompts, 1, evaluating=True, saved_as=name, most_saved=len(prompts))

    def show_clips(self, records: list[Record]) -> Record:
        audio = self.folder / "audio"
        samples = [
            {"prompt": one["prompt"], "wrote": str(audio / one["file_name"])} for one in records
        ]
        return self.show(samples)

    # ----------------------------------------------------------------------------------------------
    # Weights

    def starting_model(self) -> Any:
        """The model as it is at step 0."""
        cfg = self.cfg
        self.folder.refuse_other_weights()
        adapter = self.folder.as_it_was(cfg.adapter)
        weights = self.folder.as_it_was(cfg.weights) or (self.warm_start() if cfg.is_tiny else "")
        dtype = compute_dtype(cfg.dtype, self.device, cfg.is_tiny)
        torch.manual_seed(cfg.seed)  # every rank must draw the same weights
        model = self.build(dtype)
        if weights:
            loading.load_weights(loading.trained_part(model), Path(weights))
        return loading.prepare(model, self.device, dtype, cfg, adapter, cfg.seed)

    def trained_model(self) -> Any:
        """The one that `weights` asks for. For final/, an unfinished run gives its checkpoint."""
        cfg = self.cfg
        model = self.starting_model()
        if cfg.result == "base":
            return model
        network = loading.trained_part(model)
        result = self.folder / cfg.result
        if not self.folder.has_result():
            average = Average(model, cfg.ema_every if cfg.ema else 0)
            state = self.folder.load_unfinished(checkpoints.trainable(model) | average.mean)
            return average.model(state["step"]) if state else model
        if cfg.has_adapter:
            saved = tensor_files.Saved(result / "adapter_model.safetensors")
            checkpoints.restore(saved, lora.adapter_weights(network))
        else:
            loading.load_weights(network, result / "model.safetensors")
        return model

    def warm_start(self) -> Path:
        cfg = self.cfg
        kept = self.folder / "base/model.safetensors"
        if self.folder.has_run() and kept.exists():
            return kept
        cached = loading.warm_started(cfg.model, cfg, self.task, cfg.task_args, cfg.seed)
        self.keep_copy(cached, "base")
        return cached / "model.safetensors"

    def build(self, dtype: torch.dtype) -> Any:
        cfg = self.cfg
        if cfg.is_tiny:
            return loading.new_tiny_model(cfg.model, cfg.sample_rate)
        if cfg.is_pipeline:
            # Whatever stays frozen may be bfloat16. What is trained or exported is never rounded.
            stays_frozen = cfg.has_adapter and cfg.mode != "export"
            dtypes = {"default": dtype, "transformer": dtype if stays_frozen else torch.float32}
            return pipelines.load_pipeline(cfg.model, cfg.clip_seconds, dtypes)

        with users_code("model: build() raised"):
            model = load_function(f"{cfg.model}:build", "model")()
        for name in loading.INTERFACE:
            if not hasattr(model, name):
                raise UserError(f"model: what build() in {cfg.model} returns has no {name}")
        return model

    def write_weights(self, model: Any, name: str) -> None:
        """final/ and best/ hold the adapter, if there is one. export/ holds whole weights."""
        cfg = self.cfg
        if rank() > 0:
            return
        with self.folder.writing(name) as folder:
            if name.startswith("export"):
                loading.save_weights(model, folder, cfg.export_dtype)
            elif cfg.has_adapter:
                base = cfg.model if cfg.is_pipeline else ""
                lora.save_adapter(loading.trained_part(model), folder, base)
            else:
                loading.save_weights(model, folder)
