# A full fine-tune of Llama 3.1 8B on four 32 GB GPUs.
base_model: shapes/llama-3.1-8b
sequence_len: 1024
sample_packing: true
global_batch_size: 8
cluster:
  nodes:
    - {count: 1, gpus: 4, gpu: v100-32gb, host_memory: 400GiB}
