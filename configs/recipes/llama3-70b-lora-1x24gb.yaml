# LoRA on an unquantised Llama 3.1 70B, on one consumer card. The weights stay in host memory.
base_model: shapes/llama-3.1-70b
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
sequence_len: 2048
sample_packing: true
global_batch_size: 8
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: rtx3090, host_memory: 192GiB}
