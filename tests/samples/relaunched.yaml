# Written by dltune. Edit it, but keep the last line, which shows that it is whole.
version: 1
dataloader:
  batch_size: 4                 # the script's own
  num_workers: 4                # the script's own
  pin_memory: false             # the script's own
  persistent_workers: false     # the script's own
  prefetch_factor: 2            # the script's own
gradient_accumulation: 1
env: {}
job:
  command: [python, litdata_false_error.py]
  relaunch: true
changed: []
tuned_from: {}
tuned_loader:
  dataset: StreamingDataset
  built_by: ['litdata_false_error.py:<module>:a8c8f5c5']
  shuffles: false
  place: 0
measured:
  samples_per_s: 2148.8
  interval: [2010.9, 2296.3]
  baseline_samples_per_s: 2148.8
  baseline_interval: [2010.9, 2296.3]
  ceiling_samples_per_s: 8905.3
  data_wait_share: 0.759
  baseline_data_wait_share: 0.759
  epoch_s: 3.384
  baseline_epoch_s: 3.384
  peak_host_bytes: 794474496
  peak_shm_bytes: 40960
  peak_open_files: 32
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
# End of dltune's file (34174b94)
