"""Scripts that call torch.compile themselves."""

import sys

import pytest
from running import dltune

PAUSES_IN_BACKWARD = """
import _thread, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import torch
from torch._inductor.codecache import LambdaFuture
from torch._inductor.compile_worker.timer import Timer

def compile_on_another_thread():
    compiler = LambdaFuture(lambda: subprocess.run(["sleep", "8"]))
    ThreadPoolExecutor(1).submit(compiler.result).result()

def hang_on_another_thread():
    Timer(3600, print).record_call()  # which starts a thread of the compiler's pool
    _thread.start_new_thread(own_hook, ())
    threading.Event().wait(3600)

def own_hook():
    time.sleep(3600)

model = torch.nn.Linear(8, 1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(64, 8), batch_size=8)):
    loss = model(batch).sum()
    if step == 1:
        loss.register_hook(lambda _: globals()[sys.argv[1]]() and None)
    loss.backward()
"""

NOTES_ITS_GRAPHS = """
import time
import torch
from torch.utils.data import DataLoader

def backend(graph, inputs):
    with open("notes", "a") as notes:
        is_dynamic = any(isinstance(one, torch.SymInt) for one in inputs)
        print("dynamic" if is_dynamic else "static", file=notes)
    return graph.forward

torch.set_num_threads(1)
loader = DataLoader(torch.randn(16384, 8), 8, shuffle=True, drop_last=True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
forward = torch.compile(lambda inputs: model(inputs).square().mean(), backend=backend)
for epoch in range(3):
    for inputs in loader:
        forward(inputs).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.01)
"""


def run_until_a_stall(folder, pause):
    (folder / "train.py").write_text(PAUSES_IN_BACKWARD)
    options = ("--watch-only", "--on-stall", "stop", "--hang-timeout", 3)
    return dltune(folder, "run", *options, "--", sys.executable, "train.py", pause)


@pytest.mark.slow
def test_a_backward_pass_that_is_compiled_on_another_thread_is_no_hang(tmp_path):
    result = run_until_a_stall(tmp_path, "compile_on_another_thread")

    assert (result.status, "hang" in result.stderr) == (0, False), result


@pytest.mark.slow
def test_one_that_hangs_there_is_named_by_its_own_line(tmp_path):
    result = run_until_a_stall(tmp_path, "hang_on_another_thread")

    line = PAUSES_IN_BACKWARD.splitlines().index("    time.sleep(3600)") + 1
    assert result.status == 124 and f"train.py:{line}" in result.stderr, result


@pytest.mark.faults(weight=6)
def test_each_batch_size_is_timed_on_a_static_graph_as_in_the_real_run(tmp_path):
    (tmp_path / "train.py").write_text(NOTES_ITS_GRAPHS)
    (tmp_path / "notes").touch()
    options = ("--allow-write", "notes", "--batch-size", "8..128", "--num-workers", 0, "--json")

    result = dltune(tmp_path, "profile", *options, "--epochs", 3, "--", sys.executable, "train.py")

    assert result.record["dataloader"]["batch_size"] == 128, result
    assert set((tmp_path / "notes").read_text().split()) == {"static"}
