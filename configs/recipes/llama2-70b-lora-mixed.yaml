# LoRA on Llama 2 70B, with three generations of GPU in one job.
base_model: shapes/llama-2-70b
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
sequence_len: 2048
sample_packing: true
global_batch_size: 128
cluster:
  nodes:
    - {count: 1, gpus: 4, gpu: v100-32gb, host_memory: 256GiB}
    - {count: 1, gpus: 4, gpu: a100-40gb, host_memory: 256GiB}
    - {count: 1, gpus: 2, gpu: h100-80gb, host_memory: 256GiB}
