# No model: only the loader is tuned, within a memory limit.
job:
  target: autotune.demo:Photos
  args: {length: 512}
  batch_size: 16
  num_workers: 0..4
  max_memory: 4GiB
