version: 1
dataloader:
  batch_size: 16                # as you asked
  num_workers: 2                # more workers: not tried, predicted no faster
  pin_memory: false             # no accelerator to pin memory for
  persistent_workers: true      # measured to save 45 ms an epoch
  prefetch_factor: 2            # a deeper queue measured no faster
gradient_accumulation: 1
env: {}
job:
  target: photos:Photos
  model: shufflenet_v2_x0_5
  assumed:
    num_classes: 10
    channels: 1
    task: classification
    image_type: uint8
    image_layout: channels-last
    loss: cross-entropy
  device: cpu
  precision: fp32
  optimizer: adamw
  batch_size: 16
  num_workers: 0..2
  epochs: 3
  max_memory: 4GiB
measured:
  samples_per_s: 301.6
  interval: [267.3, 340.3]
  baseline_samples_per_s: 148.9
  baseline_interval: [134.1, 165.3]
  ceiling_samples_per_s: 384.8
  data_wait_share: 0.074
  baseline_data_wait_share: 0.618
  peak_host_bytes: 753079296
  peak_shm_bytes: 122880
  peak_open_files: 33
machine:
  device: AMD EPYC
  device_type: cpu
  usable_cpus: 2.0
  host_bytes: 25273536512
  shm_bytes: 25273536512
  open_files: 20000
  versions:
    dltune: 0.1.0
    python: 3.11.7
    torch: 2.14.1+cu130
