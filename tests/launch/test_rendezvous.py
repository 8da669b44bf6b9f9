"""A node's place among the others."""

import pytest

from autotune import UsageError
from autotune.core.job import Job
from autotune.launch.cluster.relay import placed
from autotune.launch.launchers import with_expected_ranks


def test_slurm_says_where_a_node_stands():
    slurm = {
        "SLURM_STEP_NUM_NODES": "3",
        "SLURM_NODEID": "2",
        "SLURM_STEP_NODELIST": "gpu[07,09],a",
    }
    job = placed(Job(nproc_per_node=8), slurm)
    assert (job.ranks, job.node_rank, job.rdzv_endpoint) == (24, 2, "gpu07:29450")
    assert placed(Job(), slurm).ranks == 1
    with pytest.raises(UsageError, match="--node-rank"):
        placed(Job(nnodes=2), {})


@pytest.mark.parametrize(("options", "nodes"), [({"nnodes": "1"}, 1), ({}, 2)])
def test_a_stated_number_of_nodes_wins_over_slurms(options, nodes):
    slurm = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "0", "SLURM_STEP_NODELIST": "a,b"}
    job = Job().with_options({"command": "torchrun --nproc-per-node 4 train.py", **options})

    assert placed(with_expected_ranks(job), slurm).ranks == 4 * nodes


TASKS = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "16", "SLURM_JOB_ID": "8007"}
TASKS |= {"SLURM_NODEID": "1", "SLURM_PROCID": "11", "SLURM_STEP_NODELIST": "a,b"}


@pytest.mark.parametrize("stored", [{}, {"nnodes": 16}])
def test_a_task_for_each_gpu_takes_part_with_its_one_rank(stored):
    job = placed(Job(command="python train.py", **stored), TASKS)

    assert (job.ranks, job.node_rank, job.rdzv_endpoint) == (16, 11, "a:29443")


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_NODEID": "0"},
        TASKS | {"SLURM_PTY_PORT": "40000"},
    ],
    ids=["a batch script", "a shell"],
)
def test_a_command_that_slurm_starts_once_waits_for_no_other(environ):
    assert placed(Job(command="python train.py"), environ).ranks == 1
