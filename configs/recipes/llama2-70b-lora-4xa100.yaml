# LoRA on Llama 2 70B on four A100s, with the weights on the GPUs. Saving takes no more memory than a step.
base_model: shapes/llama-2-70b
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
sequence_len: 4096
sample_packing: true
micro_batch_size: 1
gradient_checkpointing: true
offload: {parameters: none}
cluster:
  nodes:
    - {count: 1, gpus: 4, gpu: a100-80gb, host_memory: 256GiB}
