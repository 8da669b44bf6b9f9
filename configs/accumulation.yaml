# The optimizer always sees 64 samples. The batch size that is fastest sets the accumulation.
job:
  target: autotune.demo:Photos
  args: {length: 512}
  model: autotune.demo:SmallCnn
  optimizer: sgd
  effective_batch_size: 64
  batch_size: [16, 32]
  num_workers: [0, 1]
  epochs: 30
