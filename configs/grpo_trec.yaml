# A real gain on a laptop: SmolLM2-135M-Instruct learns to say what a question asks for, in one
# token. Needs the hf extra. The questions are TREC's, labelled by Li and Roth (2002). Fetch and
# convert them once:
#   curl -fL --create-dirs -o 'data/TREC.#1' 'https://raw.githubusercontent.com/harvardnlp/sent-conv-torch/d61ded0/data/raw/TREC.{train,test}'
#   python docs/examples/convert_trec.py data
# Then:
#   python grpo.py configs/grpo_trec.yaml data=data/trec_train.jsonl eval_data=data/trec_test.jsonl
task: trec
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Under this wording, the two classes that are hardest to tell apart start equally likely.
prompt_template: "{question}\nIs this asking for a thing, number, place, person, description or abbreviation? The question is asking for a"
chat: false
lora_rank: 16
lora_alpha: 32

steps: 110
prompts_per_step: 8
group_size: 32      # a prompt is computed once, so one-token completions are nearly free
max_new_tokens: 1
# Under the plain `answer` reward, one of those two often dies out. tasks/trec.py says why, and has
# a reward that prevents it, given these two keys.
score_by_group: true
scale: none
lr: 3e-4
lr_warmup: 10
lr_decay: linear

eval_temperature: 0
eval_every: 110
show_every: 0
