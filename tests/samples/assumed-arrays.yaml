# Written by dltune. Edit it, but keep the last line, which shows that it is whole.
version: 1
dataloader:
  batch_size: 4                 # as you asked
  num_workers: 0                # as you asked
  pin_memory: false             # no accelerator to pin memory for
  persistent_workers: false     # no workers
  prefetch_factor: null         # no workers
gradient_accumulation: 1
env: {}
job:
  target: keyword_transform:Photos
  model: resnet18
  assumed:
    num_classes: 4
    classes_from: guess
    transform: crop
    transform_size: 224
    collate: arrays
    task: classification
    image_key: image
    target_key: target
    loss: cross-entropy
  device: cpu
  precision: fp32
  optimizer: adamw
  batch_size: 4
  num_workers: 0
  epochs: 2
measured:
  samples_per_s: 0.6
  interval: [0.5, 0.8]
  baseline_samples_per_s: 0.6
  baseline_interval: [0.5, 0.8]
  ceiling_samples_per_s: 0.9
  data_wait_share: 0.016
  baseline_data_wait_share: 0.016
  peak_host_bytes: 1042132416
  peak_shm_bytes: 0
  peak_open_files: 16
machine:
  device: AMD EPYC
  device_type: cpu
  usable_cpus: 2.0
  host_bytes: 25276125184
  shm_bytes: 25276125184
  open_files: 20000
  versions:
    dltune: 0.1.0
    python: 3.11.7
    torch: 2.14.1+cu130
# End of dltune's file (4acc87b0)
