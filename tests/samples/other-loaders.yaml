# Written by dltune. Edit it, but keep the last line, which shows that it is whole.
version: 1
dataloader:
  batch_size: 32                # your own, kept because it affects convergence
  num_workers: 4                # more workers: not tried, predicted no faster
  pin_memory: false             # no accelerator to pin memory for
  persistent_workers: false     # persistent workers measured 21% faster, which is within the noise
  prefetch_factor: 2            # more prefetching: not tried, predicted no faster
gradient_accumulation: 1
env: {}
job:
  command: [python, train.py, plain_validation]
changed: []
tuned_from: {}
tuned_loader:
  dataset: Records
  built_by: ['train.py:main:54d8b046', 'train.py:<module>:978387b7']
  shuffles: true
  place: 0
other_loaders:
- role: validation
  location: train.py:90
  tuned_loader:
    dataset: Records
    built_by: ['train.py:main:c6d9b829', 'train.py:<module>:978387b7']
    shuffles: false
    place: 0
  dataloader:
    num_workers: 10
    persistent_workers: true
    prefetch_factor: 2
  tuned_from:
    num_workers: 0
    persistent_workers: false
    prefetch_factor: null
measured:
  samples_per_s: 689.3
  interval: [651.2, 729.6]
  baseline_samples_per_s: 716.0
  baseline_interval: [648.5, 790.5]
  ceiling_samples_per_s: 947.1
  data_wait_share: 0.243
  baseline_data_wait_share: 0.219
  epoch_s: 8.002
  baseline_epoch_s: 13.786
  gain: 1.723
  gain_interval: [1.632, 1.818]
  peak_host_bytes: 805051392
  peak_shm_bytes: 180224
  peak_open_files: 61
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
# End of dltune's file (d26c3870)
