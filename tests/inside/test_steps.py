"""What the hooks count as a step."""

import torch
from running import dltune

from autotune.inside.driver.culprits import LossWatch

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


REPLAYS = """
import torch
from autotune.inside.hooks.steps import StepHooks

class Graph:
    capture_begin = capture_end = replay = lambda self, **options: None

torch.cuda.CUDAGraph, steps = Graph, []
StepHooks(lambda: None, steps.append).install()

for passes in (0, 1, 2):
    graph = Graph()
    graph.capture_begin(pool=None)
    for _ in range(passes):
        torch.ones(2, requires_grad=True).sum().backward()
    graph.capture_end()
    captured = len(steps)
    for _ in range(3):
        graph.replay()
    print(captured, len(steps))
    steps.clear()
torch.ones(2, requires_grad=True).sum().backward()
print(len(steps))
"""


def test_a_cuda_graphs_backward_pass_counts_when_replayed_and_not_when_captured(tmp_path):
    result = dltune(tmp_path, REPLAYS, program=["-c"])

    assert result.stdout.splitlines() == ["0 0", "0 3", "0 6", "1"], result


def test_a_loss_is_judged_by_the_value_that_it_had_in_its_step():
    watch, graphs_output = LossWatch(rank=0, lag=2), torch.tensor(1.0)

    watch.add_loss(graphs_output)
    graphs_output.fill_(torch.nan)

    assert watch.verdict() is None
    watch.add_loss(graphs_output)
    graphs_output.fill_(1.0)
    assert watch.verdict().spoilt == "loss"
