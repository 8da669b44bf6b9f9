# Written by dltune. Edit it, but keep the last line, which shows that it is whole.
version: 1
dataloader:
  batch_size: 4
  num_workers: 3                # where --adapt has settled
  pin_memory: false
  persistent_workers: false
  prefetch_factor: 2
gradient_accumulation: 1
env: {}
job:
  command: [python, to_adapt.py, no_workers, --workers, "0", --samples, "160", --batches, "300"]
changed: [num_workers]
tuned_from:
  num_workers: 0
tuned_loader:
  dataset: Rows
  built_by: ['to_adapt.py:make_loader:265dfa17', 'to_adapt.py:main:6505ca2c', 'to_adapt.py:<module>:ba728bbf']
  shuffles: true
  place: 0
measured: {}
machine:
  usable_cpus: 2.0
  host_bytes: 25276125184
  shm_bytes: 25276125184
  open_files: 20000
  versions:
    dltune: 0.1.0
# End of dltune's file (e210909e)
