version: 1
dataloader:
  batch_size: 180               # the largest that leaves memory headroom
  num_workers: 3                # more gained nothing
  pin_memory: false             # no accelerator to pin memory for
  persistent_workers: true      # saves 119 ms an epoch
  prefetch_factor: 4            # a deeper queue rides out slow batches
gradient_accumulation: 1
env: {}
job:
  target: workloads:Light
  args:
    size: 6400
    latency_ms: 1.5
  model: workloads:small_device
  device: cpu
  precision: fp32
  optimizer: adamw
  max_memory: 4GiB
measured:
  samples_per_s: 1141.0
  interval: [1011.1, 1287.5]
  baseline_samples_per_s: 279.7
  baseline_interval: [194.5, 402.4]
  ceiling_samples_per_s: 1418.7
  data_wait_share: 0.178
  baseline_data_wait_share: 0.684
  peak_host_bytes: 584459264
  peak_shm_bytes: 7241728
  peak_open_files: 38
machine:
  device: AMD EPYC
  usable_cpus: 2.0
  host_bytes: 25273536512
  shm_bytes: 25273536512
  open_files: 20000
  versions:
    dltune: 0.1.0
    python: 3.11.7
    torch: 2.14.1+cu130
