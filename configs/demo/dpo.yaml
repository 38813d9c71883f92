# Takes the demo's pirate further with DPO: it learns to prefer answering a question to dodging it.
# Run `./run demo` first, and then `./run exec ballast launch configs/demo/dpo.yaml -n 2`.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_model_dir: outputs/demo/final

rl: dpo
rpo_alpha: 0.5  # also learns the chosen answers, so that they don't grow less likely
datasets:
  - {path: pairs.jsonl, type: chat_template.default}  # 60 model-written pairs
val_set_size: 16
sequence_len: 128

device: cpu
global_batch_size: 4
num_epochs: 1
learning_rate: 3e-4
warmup_steps: 2
evals_per_epoch: 2
output_dir: outputs/demo-dpo
