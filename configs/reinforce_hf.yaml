# The strategies as prompts that steer a frozen chat model, on your problems and answers. Needs the hf extra.
#   python reinforce.py configs/reinforce_hf.yaml data=mine.jsonl
# The reward is signed_answer, so the Answer prompt asks for the answer alone.
# A model this small may not gain. Without `data` it runs on small sums.
model: HuggingFaceTB/SmolLM2-135M-Instruct

strategies:
  Next: "So far: {step}\nWork out the next step.\n"
  Reflect: "So far: {step}\nCheck this for a mistake, and correct it.\n"
  Explore: "So far: {step}\nTry a different approach.\n"
  Decompose: "So far: {step}\nName the first smaller question to settle, and settle it.\n"
  Summarize: "So far: {step}\nSum up what is known.\n"
  Recall: "So far: {step}\nState a fact or formula that helps.\n"
  Answer: "So far: {step}\nReply with the final answer and nothing else.\n"
step_prompt: "Problem: {question}\n{edges}"
max_nodes: 2

prompts_per_step: 4
group_size: 4
lr: 1e-3
baseline: leave_one_out
entropy_weight: 0.05

search_chains: 7

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: sums
  rewards: {last_number: 2.0}    # 2 or 0 gives the same advantages as +1 or -1
  steps: 10
  token_budget: 64
  max_new_tokens: 32
  eval_every: 5
  eval_size: 16
  save_every: 5
  show_every: 5
  search_problems: 10
