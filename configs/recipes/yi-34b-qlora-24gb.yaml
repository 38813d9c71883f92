# QLoRA on Yi 34B on one 24 GB card, with the weights on the GPU. Its maximum context of 200,000 costs nothing.
base_model: shapes/yi-34b-200k
adapter: qlora
load_in_4bit: true
lora_r: 16
lora_alpha: 32
lora_target_linear: true
optimizer: adamw_bnb_8bit
sequence_len: 1400
sample_packing: true
micro_batch_size: 1
gradient_checkpointing: true
device_memory: 23GiB
offload: {parameters: none}
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: rtx3090, host_memory: 64GiB}
