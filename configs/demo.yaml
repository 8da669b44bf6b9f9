# Photos on a slow share, read by code that leaks, and a torchvision model. Nothing is downloaded.
job:
  target: autotune.demo:PhotosOnAShare
  args: {side: 32}
  model: shufflenet_v2_x0_5
  batch_size: 32
  max_memory: 4GiB
  epochs: 90
