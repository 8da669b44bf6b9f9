# The built-in JPEG dataset with a torchvision model. Nothing is downloaded.
job:
  target: autotune.demo:Photos
  args: {side: 64}
  model: shufflenet_v2_x0_5
  model_args: {num_classes: 10}
  batch_size: 16..64
  budget: 70s
