# QLoRA on Llama 3.1 8B at its whole context, on one 24 GB card. Unsloth publishes 78,475 tokens for it.
base_model: shapes/llama-3.1-8b
adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 64
lora_target_linear: true
sequence_len: 131072
sample_packing: true
global_batch_size: 1
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: rtx3090, host_memory: 64GiB}
