# QLoRA on Yi 34B at 32,768 tokens, on one 24 GB card.
base_model: shapes/yi-34b-200k
adapter: qlora
load_in_4bit: true
lora_r: 16
lora_alpha: 32
lora_target_linear: true
sequence_len: 32768
sample_packing: true
global_batch_size: 1
device_memory: 23GiB
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: rtx3090, host_memory: 64GiB}
