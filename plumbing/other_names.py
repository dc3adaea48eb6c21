"""What TRL, transformers and peft call our keys. These are not accepted, but point to ours."""

from collections.abc import Collection

# {our key, or those of which a script has one: their names for it}
THEIR_NAMES = {
    "model": "model_name_or_path model_name model_id",
    "data": "dataset dataset_name train_dataset train_file data_files",
    "eval_data": "eval_dataset validation_file",
    "out_dir": "output_dir resume_from_checkpoint",
    "lr": "learning_rate",
    "lr_warmup": "warmup_steps warmup_ratio",
    "lr_decay": "lr_scheduler_type",
    "steps": "max_steps",
    "epochs": "num_train_epochs num_epochs",
    "optimizer": "optim",
    "adam_betas": "adam_beta1 adam_beta2",
    "adam_eps": "adam_epsilon",
    "rows_per_step pairs_per_step prompts_per_step": (
        "batch_size train_batch_size per_device_train_batch_size gradient_accumulation_steps"
    ),
    "micro_batch": "per_device_eval_batch_size",
    "eval_every": "eval_steps eval_strategy",
    "save_every": "save_steps save_strategy",
    "keep_checkpoints": "save_total_limit",
    "wandb_project": "report_to",
    "dtype": "bf16 fp16 torch_dtype",
    "compile": "torch_compile",
    "activation_checkpointing": "gradient_checkpointing",
    "shard": "fsdp deepspeed",
    "quantize": "load_in_4bit",
    "lora_rank": "r lora_r use_peft peft_config",
    "lora_targets": "target_modules lora_target_modules",
    "max_length": "max_seq_length",
    "chat_template": "chat_template_path",
    "rewards": "reward_funcs reward_weights reward_model_name_or_path",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length",
    "updates_per_rollout": "num_iterations",
    "minibatches": "steps_per_generation",
    "clip_low": "epsilon",
    "clip_high": "epsilon_high",
    "average loss": "loss_type",
    "scale": "scale_rewards",
    "ratio": "importance_sampling_level",
    "mask_truncated": "mask_truncated_completions",
    "entropy_weight": "entropy_coef",
    "environment": "environment_factory",
    "vllm_urls": "use_vllm vllm_server_base_url",
    "center_weight": "center_rewards_coefficient",
    "teacher": "teacher_model_name_or_path",
}


def our_name_for(name: str, keys: Collection[str]) -> str:
    """A hint to put after an unknown key, or "". `keys` are those that the script has."""
    for ours, theirs in THEIR_NAMES.items():
        known = [key for key in ours.split() if key in keys]
        if known and name in theirs.split():
            return f" (here that is {known[0]})"
    return ""
