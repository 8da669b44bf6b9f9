"""What dltune does on a GPU, tested on the CPU against an asynchronous fake of one."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import torch
from running import LAB, dltune, write_config

from autotune.core.answers import TrialFailed
from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.core.units import MIB
from autotune.inside.driver import device
from autotune.launch.runner import ProcessRunner
from autotune.tune import estimates
from autotune.wire.requests import Measure, RunEpoch, TimeSamples, TimeStep, UnreadBatches
from autotune.wire.settings import Settings

ALONE = Settings(16, pin_memory=True)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(LAB)
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def start(data=None, job=None, **model):
            options = {"args": data or {}, "model_args": model, **(job or {})}
            runner = ProcessRunner(
                Job(target="fake_gpu:Data", model="fake_gpu:Model", **options), ALONE, bool
            )
            stack.callback(runner.supervise, lambda: None)
            runner.start()
            return runner

        yield start


def test_a_tune_on_a_gpu_whose_first_steps_try_large_workspaces(tmp_path):
    """90% of the free 1000 MiB holds 200 samples, beside the weights and the optimizer's state."""
    model = {"fixed_ms": 30, "sample_ms": 0.1, "free_mib": 1000, "sample_mib": 4, "spike_mib": 3}
    model |= {"weight_mib": 40, "state_mib": 40, "outside_mib": 20}
    options = [f"--model-arg={name}={value}" for name, value in model.items()]
    options += ["--arg=length=8192", "--num-workers=0,1", "--epochs=3", "--json"]

    result = dltune(tmp_path, "profile", "fake_gpu:Data", "--model=fake_gpu:Model", *options)

    assert result.status == 0, result
    record, measured = result.record, result.record["measured"]
    size = record["dataloader"]["batch_size"]
    assert 190 <= size <= 200
    assert [trial["outcome"] for trial in record["trials"] if trial["stage"] == "rehearse"] == [
        "ok"
    ]
    assert measured["peak_device_bytes"] == (100 + 4 * size) * MIB
    # Launching is instant, so only a clock that waits for the device stays under this.
    assert measured["ceiling_samples_per_s"] <= 1.001 * size / (0.03 + 0.0001 * size)
    assert (record["job"]["device"], record["machine"]["device"]) == ("cuda", "Fake GPU")
    assert "Device      cuda (Fake GPU)" in result.stderr
    notes = " ".join(record["notes"])
    assert "held 1000 MiB" in notes and "--nproc-per-node 2" in notes


def test_figures_come_from_the_devices_clock(gpu):
    """A step takes 400 ms, and a load 200 ms that the device need not wait for."""
    runner = gpu({"read_ms": 12.5}, fixed_ms=400, sample_ms=0)

    for settings in (ALONE.but(num_workers=1), ALONE):
        timing = runner.run(Measure(settings, 0, 1.0, 1.5)).reply
        measured = estimates.from_timing(settings, timing, 1_000_000)

        assert measured.samples_per_s == pytest.approx(40, rel=0.02)
        assert measured.relative_error <= 0.02
        assert timing.starved_share < 0.02
    assert runner.run(TimeStep(16, 0.0)).reply.host_share < 0.5


def test_a_step_that_waits_for_its_loss_leaves_no_time_to_load(gpu):
    runner = gpu({"read_ms": 12.5}, fixed_ms=200, sample_ms=0, logs=True)

    timing = runner.run(Measure(ALONE, 0, 0.5, 0.5)).reply

    assert estimates.from_timing(ALONE, timing, 1_000_000).samples_per_s <= 40
    assert timing.wait_share > 0.4


def test_fp16_is_measured_with_the_optimizers_state(gpu):
    """The gradients overflow until the scale has halved a few times."""
    job = {"precision": "fp16", "effective_batch_size": 256}
    runner = gpu(job=job, fixed_ms=1, sample_ms=0, gradient_scale=3e6, state_mib=8000)

    report = runner.run(RunEpoch(ALONE, 1, UnreadBatches(3))).reply

    assert report.optimizer_stepped
    assert report.device_bytes == (200 + 8000 + 16 * 83) * MIB


def test_a_state_that_does_not_fit_is_named_at_every_size(gpu):
    runner = gpu(fixed_ms=1, sample_ms=0, state_mib=20_000)

    for size in (8, 4):
        with pytest.raises(TrialFailed) as caught:
            runner.run(TimeStep(size, 0.0))

        assert caught.value.cause.code == "device-memory"
        assert "no batch size will help" in caught.value.cause.advice
    assert not caught.value.in_fresh_process


def test_an_oom_outside_the_allocator_gets_a_new_process(gpu):
    runner = gpu(fixed_ms=1, sample_ms=0, error="CUBLAS_STATUS_ALLOC_FAILED", error_above=16)

    for _ in range(2):
        with pytest.raises(TrialFailed) as caught:
            runner.run(TimeStep(32, 0.0))

        assert (caught.value.cause.code, caught.value.in_fresh_process) == ("device-memory", True)
    assert "smaller batch" in caught.value.cause.advice


def test_batches_on_the_device_are_not_pinned(gpu):
    runner = gpu({"on_device": True}, fixed_ms=1, sample_ms=0)

    costs = runner.run(TimeSamples(0.0, 16)).reply

    assert (costs.on_device, costs.can_be_pinned) == (True, False)
    assert runner.run(TimeStep(16, 0.0)).reply.batch_size == 16


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ({"start_error": "The NVIDIA driver on your system is too old"}, "too old.*--device cpu"),
        ({"start_error": "CUDA-capable device(s) is/are busy or unavailable"}, "compute mode"),
        ({"error": "CUDA error: no kernel image is available"}, "sm_120.*sm_80, sm_90"),
    ],
    ids=["driver", "compute mode", "architecture"],
)
def test_a_broken_installation_is_refused_in_its_own_words(gpu, fault, says):
    with pytest.raises(UsageError) as caught:
        gpu(**fault).run(TimeStep(8, 0.0))

    assert re.search(says, f"{caught.value.message} {caught.value.remedy}")


def test_a_kernel_that_fails_late_is_traced_to_its_sample(tmp_path):
    job = {"args": {"length": 64, "bad": 41}, "model": "fake_gpu:Model", "device": "cuda"}
    write_config(tmp_path, "fake_gpu:Data", job, pin_memory=True)

    result = dltune(tmp_path, "check", "--json")

    (finding,) = result.errors
    assert (finding["code"], finding["index"]) == ("model-error", 41)
    assert "Assertion `t >= 0 && t < n_classes` failed" in finding["message"]


@pytest.mark.parametrize(("holding", "also_used"), [({1}, ()), ({0, 1}, ("cuda:0",))])
def test_a_script_on_the_second_gpu_is_measured_there(monkeypatch, holding, also_used):
    """`.to("cuda:1")` leaves the current device at 0, and so must dltune."""

    def index_of(handle):
        return getattr(handle, "index", handle)

    cuda = SimpleNamespace(
        current_device=lambda: 0,
        device_count=lambda: 2,
        get_device_properties=lambda handle: SimpleNamespace(name="", uuid=f"id-{handle.index}"),
        mem_get_info=lambda handle: ((1 + handle.index) * 100 * MIB, 1000 * MIB),
        memory_reserved=lambda handle: 7 * MIB * (index_of(handle) in holding),
    )
    monkeypatch.setattr(device, "torch", SimpleNamespace(cuda=cuda, device=torch.device))

    info = device.open_script_device("cuda:1").info()

    assert (info.uuid, info.free_bytes, info.also_used) == ("id-1", 207 * MIB, also_used)
