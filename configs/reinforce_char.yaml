# A controller learns which rewrites a frozen char LSTM should apply to five kinds of arithmetic. No download.
#   python reinforce.py configs/reinforce_char.yaml
#   python reinforce.py configs/reinforce_char.yaml mode=sample prompt="g*(4+5)"
model: lstm
task: mod10
warm_steps: 1800
warm_batch: 64
warm_lr: 1e-2

# The warm start taught the LSTM to read a parent followed by one letter: "3+4*2N:" -> "7*2".
strategies:
  Next: "{step}N"
  Reflect: "{step}F"
  Explore: "{step}E"
  Decompose: "{step}D"
  Summarize: "{step}S"
  Recall: "{step}R"
  Answer: "{step}A"
step_prompt: "{edges}:"
max_nodes: 4
token_budget: 16
max_new_tokens: 10

steps: 600
prompts_per_step: 16
group_size: 8
lr: 3e-3
baseline: moving
entropy_weight: 0.2
entropy_steps: 600

eval_every: 50
eval_size: 500
save_every: 100
show_every: 200
