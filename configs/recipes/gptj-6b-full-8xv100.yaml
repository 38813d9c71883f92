# A full fine-tune of GPT-J on eight V100s, on a host with only 128 GB.
base_model: shapes/gpt-j-6b
sequence_len: 1024
sample_packing: true
global_batch_size: 8
cluster:
  nodes:
    - {count: 1, gpus: 8, gpu: v100-32gb, host_memory: 119GiB}
