"""What the hooks count as a step."""

from running import dltune

COUNTS_STEPS = """
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
import torch
from autotune.inside.hooks.patches import install_hooks

steps = []
unused = dict(built=None, iterate=None, length=None, begin_backward=lambda: None)
install_hooks(SimpleNamespace(backward=steps.append, **unused))
from torch._dynamo.utils import counters
from torch.utils.checkpoint import CheckpointFunction, checkpoint

def count(step):
    steps.clear()
    for _ in range(3):
        step(torch.ones(2, requires_grad=True))
    print(len(steps))

def checkpointed(inputs):
    checkpoint(torch.sin, inputs, use_reentrant=True).sum().backward()

def survives_an_error(inputs):
    try:
        inputs.detach().sum().backward()
    except RuntimeError:
        inputs.sum().backward()

count(checkpointed)
engine, own = ThreadPoolExecutor(1), CheckpointFunction.backward  # as on a GPU
CheckpointFunction.backward = staticmethod(lambda *given: engine.submit(own, *given).result())
count(checkpointed)
count(survives_an_error)
count(torch.compile(lambda inputs: inputs.sin().sum().backward(), backend="eager"))
print([reason for reason in counters["graph_break"] if "autotune" in reason])
"""


def test_each_outermost_backward_pass_is_one_step(tmp_path):
    result = dltune(tmp_path, COUNTS_STEPS, program=["-c"])

    assert result.stdout.split() == ["3", "3", "3", "3", "[]"], result
