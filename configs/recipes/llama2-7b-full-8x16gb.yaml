# A full fine-tune of Llama 2 7B, with fp32 master weights, on eight 16 GB GPUs.
base_model: shapes/llama-2-7b
sequence_len: 1024
sample_packing: true
global_batch_size: 48
cluster:
  nodes:
    - {count: 1, gpus: 8, gpu: v100-16gb, host_memory: 320GiB}
