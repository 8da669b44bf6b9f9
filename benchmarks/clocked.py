"""Runs an unmodified script, and prints the seconds from its first step to its end as JSON.

python benchmarks/clocked.py SCRIPT [ARGUMENT...]
"""

import json
import runpy
import sys
import time

import torch

first_step_at, own_backward = [], torch.Tensor.backward


def backward(*arguments, **keywords):
    own_backward(*arguments, **keywords)
    if not first_step_at:
        first_step_at.append(time.perf_counter())


if __name__ == "__main__":
    torch.Tensor.backward, sys.argv = backward, sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"\n{json.dumps({'seconds': time.perf_counter() - first_step_at[0]})}")
