"""The checks that need a real GPU: `make gpu-check`. They print the figures that they saw."""

import json

import pytest
import torch
from running import dltune

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MODULE = """
import sys, time
import torch, torchvision

class Ready(torch.utils.data.Dataset):
    def __init__(self, side=224):
        self.image = torch.rand(3, side, side)
    def __len__(self):
        return 200_000
    def __getitem__(self, index):
        return self.image, index % 10

class Greedy(torch.nn.Module):
    "Needs a hundredth of the free memory per sample, and rewards large batches."
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 10)
        self.sample_bytes = torch.cuda.mem_get_info()[0] // 100
    def forward(self, inputs):
        torch.empty(len(inputs) * self.sample_bytes, dtype=torch.uint8, device=inputs.device)
        time.sleep(0.03)
        return self.head(inputs.flatten(1)[:, :8])

def pooling():
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 10)
    return torch.nn.Sequential(*layers)

if __name__ == "__main__":
    import autotune
    from autotune.demo import Photos

    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    settings = autotune.load().dataloader
    loader = torch.utils.data.DataLoader(Photos(12_000, 224), shuffle=True, **settings)
    for epoch in range(2):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for images, labels in loader:
            with torch.autocast("cuda", torch.float16):
                output = model(images.cuda(non_blocking=True))
                loss = torch.nn.functional.cross_entropy(output, labels.cuda(non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
    print(12_000 / (time.perf_counter() - started))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "gpu_job.py").write_text(MODULE)
    return tmp_path


def tune(folder, *arguments):
    result = dltune(folder, "profile", *arguments, "--device", "cuda", "--json")
    print(result.stderr)
    assert result.status == 0, result
    return result


def test_real_oom_and_recovery(folder):
    knobs = ("--arg", "side=8", "--batch-size", "64,512", "--num-workers", 0, "--budget", "60s")

    result = tune(folder, "gpu_job:Ready", "--model", "gpu_job:Greedy", *knobs)

    assert "batch 512: device-memory" in result.stderr
    assert result.record["dataloader"]["batch_size"] == 64
    assert result.record["measured"]["peak_device_bytes"] <= result.record["limits"]["device_bytes"]


def test_pinned_against_unpinned(folder):
    job = ("gpu_job:Ready", "--model", "gpu_job:pooling", "--batch-size", 128, "--num-workers", 4)

    pinned = tune(folder, *job, "--budget", "50s", "--pin-memory").record
    unpinned = tune(folder, *job, "--budget", "50s", "--no-pin-memory").record

    print(json.dumps({"pinned": pinned["measured"], "unpinned": unpinned["measured"]}, indent=1))
    assert pinned["dataloader"]["pin_memory"] and not unpinned["dataloader"]["pin_memory"]
    assert pinned["measured"]["peak_host_bytes"] > unpinned["measured"]["peak_shm_bytes"]


def test_a_resnet50_tune_agrees_with_a_plain_loop(folder):
    data = ("autotune.demo:Photos", "--arg", "length=12000", "--arg", "side=224")
    record = tune(
        folder, *data, "--model", "resnet50", "--precision", "fp16", "--budget", "150s"
    ).record

    plain = dltune(folder, program=["gpu_job.py"])

    assert plain.status == 0, plain
    print(record["machine"]["device"], record["measured"], "plain loop:", plain.stdout)
    assert record["measured"]["samples_per_s"] == pytest.approx(float(plain.stdout), rel=0.2)
