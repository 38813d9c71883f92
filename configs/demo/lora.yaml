# Teaches a small model to answer like a pirate, on a CPU. `./run demo` runs it on 2 ranks.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - {path: chat.jsonl, type: chat_template}  # 100 model-written conversations
val_set_size: 10
sequence_len: 256
sample_packing: true

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true

device: cpu
global_batch_size: 2
num_epochs: 2
learning_rate: 1e-3
warmup_steps: 2
evals_per_epoch: 2
output_dir: outputs/demo
