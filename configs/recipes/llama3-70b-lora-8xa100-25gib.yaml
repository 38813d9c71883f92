# LoRA on Llama 3.1 70B in 25 GiB a GPU, with the weights on the GPUs. torchtune publishes 27.6 GiB for this batch.
base_model: shapes/llama-3.1-70b
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj]
micro_batch_size: 2
sequence_len: 2048
sample_packing: true
global_batch_size: 16
device_memory: 25GiB
offload: {parameters: none}
cluster:
  nodes:
    - {count: 1, gpus: 8, gpu: a100-80gb, host_memory: 512GiB}
