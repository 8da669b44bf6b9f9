version: 1
dataloader:
  batch_size: 16                # your own, kept because it affects convergence
  num_workers: 4                # more workers: not tried, predicted 24% faster
  pin_memory: false             # no accelerator to pin memory for
  persistent_workers: true      # measured to save 79 ms an epoch
  prefetch_factor: 4            # a shorter queue: not tried, predicted no faster
gradient_accumulation: 1
env: {}
job:
  command: [python, train.py]
  num_workers: 0..4
  epochs: 3
  max_memory: 4GiB
changed: [num_workers, persistent_workers, prefetch_factor]
tuned_loader:
  dataset: Photos
  built_by: ['<module>:261002d1']
  shuffles: true
  place: 0
measured:
  samples_per_s: 933.5
  interval: [890.3, 978.9]
  baseline_samples_per_s: 236.5
  baseline_interval: [225.6, 247.9]
  ceiling_samples_per_s: 38934.3
  data_wait_share: 0.952
  baseline_data_wait_share: 0.985
  peak_host_bytes: 746467328
  peak_shm_bytes: 368640
  peak_open_files: 37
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
