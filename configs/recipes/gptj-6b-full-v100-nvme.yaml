# Without a disk, this job needs about 100 GiB of host memory.
base_model: shapes/gpt-j-6b
offload: {folder: /local/scratch}
sequence_len: 1024
sample_packing: true
global_batch_size: 32
cluster:
  nodes:
    - {count: 1, gpus: 1, gpu: v100-16gb, host_memory: 32GiB, local_disk: 256GiB}
