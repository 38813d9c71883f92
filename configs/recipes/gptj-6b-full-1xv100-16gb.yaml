# A full fine-tune of GPT-J on one 16 GB V100. The optimizer runs on the host.
base_model: shapes/gpt-j-6b
sequence_len: 1024
sample_packing: true
global_batch_size: 8
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: v100-16gb, host_memory: 119GiB}
