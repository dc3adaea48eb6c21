# A real model on a laptop: SmolLM2-135M-Instruct learns to give a small sum and then stop. Needs the hf extra.
#   python grpo.py configs/grpo_hf.yaml
#   python grpo.py configs/grpo_hf.yaml data=mine.jsonl    your own questions and answers
# With `data`, the reward is `answer`, which pays only a stated answer. If your prompts ask for no format, add
#   system_prompt='Give the final answer in \boxed{}.'    or, for numbers,    rewards="{last_number: 1}"
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
group_size: 8
beta: 0

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: sums
  rewards: {last_number: 0.5, last_number_and_stop: 0.5}
  steps: 45
  prompts_per_step: 4
  max_new_tokens: 16
  lr: 2e-4
  eval_every: 15
  eval_samples: 4
  save_every: 15
  show_every: 5
