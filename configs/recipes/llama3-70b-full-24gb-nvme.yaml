# Every weight of a 70B model, on one consumer card and a disk.
base_model: shapes/llama-3.1-70b
offload: {folder: /local/scratch}
sequence_len: 2048
sample_packing: true
global_batch_size: 32
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: rtx3090, host_memory: 128GiB, local_disk: 2048GiB}
