# Written by dltune. Edit it, but keep the last line, which shows that it is whole.
version: 1
dataloader:
  batch_size: 2                 # the largest measured to leave memory headroom
  num_workers: 0                # workers: not tried, predicted no faster
  pin_memory: false             # no accelerator to pin memory for
  persistent_workers: false     # no workers
  prefetch_factor: null         # no workers
gradient_accumulation: 4
env: {}
job:
  command: [python, run_clm.py, --model_name_or_path, distilbert/distilgpt2, --train_file, train.txt, --validation_file, val.txt, --do_train, --do_eval, --block_size, "128", --num_train_epochs, "1", --output_dir, out, --per_device_train_batch_size, "1", --gradient_accumulation_steps, "8", --per_device_eval_batch_size, "2", --report_to, "none", --save_strategy, "no"]
  batch_size: 1..8
  max_memory: 3400MiB
changed: [batch_size, gradient_accumulation]
tuned_from:
  batch_size: 1
  gradient_accumulation: 8
tuned_loader:
  dataset: Dataset
  built_by: ['trainer.py:_get_dataloader:4808f49e', 'trainer.py:get_train_dataloader:d1c5fc03', 'trainer.py:_inner_training_loop:a74561fa', 'run_clm.py:main:edc0f87e']
  shuffles: true
  place: 0
measured:
  samples_per_s: 1.1
  interval: [1.0, 1.3]
  baseline_samples_per_s: 1.0
  baseline_interval: [0.8, 1.1]
  ceiling_samples_per_s: 1.5
  data_wait_share: 0.001
  baseline_data_wait_share: 0.001
  epoch_s: 190.941
  baseline_epoch_s: 220.561
  gain: 1.155
  gain_interval: [0.938, 1.422]
  peak_host_bytes: 3055034368
  peak_shm_bytes: 0
  peak_open_files: 9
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
# End of dltune's file (c6519226)
