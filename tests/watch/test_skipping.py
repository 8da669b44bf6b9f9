"""`run` on a loop that resumes a stream by throwing its first batches away."""

import json
import sys

import pytest
import yaml
from running import dltune, slow_row

SCRIPT = """
import json, sys
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

class Shards(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for shard in range(4)[info.id :: info.num_workers] if info else range(4):
            for row in range(40):
                yield 40 * shard + row, info.num_workers if info else 0

how, loader = sys.argv[1], DataLoader(Shards(), batch_size=4, num_workers=int(sys.argv[2]))
weight, epochs = torch.ones(1, requires_grad=True), []
if how == "counts":
    assert sum(1 for _ in loader) == 40
for epoch in range(2):
    rows, workers = [], set()
    for step, (ids, readers) in enumerate(list(loader) if how == "keeps" else loader):
        if how == "resumes" and epoch == 0 and step < 20:
            continue
        (weight * ids).sum().backward()
        rows += ids.tolist()
        workers.update(readers.tolist())
    epochs.append({"rows": rows, "workers": sorted(workers)})
print(json.dumps(epochs))
"""


def run(folder, how, own=0):
    (folder / "train.py").write_text(SCRIPT)
    line = next(n for n, text in enumerate(SCRIPT.splitlines(), 1) if "DataLoader(Shards" in text)
    config = {
        "dataloader": {"num_workers": 2, "persistent_workers": True},
        "tuned_from": {"num_workers": own},
        "job": {"command": [sys.executable, "train.py"], "loader": f"train.py:{line}"},
    }
    (folder / "dltune.yaml").write_text(yaml.safe_dump(config))
    result = dltune(folder, "run", "--", sys.executable, "train.py", how, own)
    assert result.status == 0, result
    return json.loads(result.stdout)


@pytest.mark.parametrize("own", [0, slow_row(1)])
def test_the_resumed_epoch_has_the_scripts_own_order_and_the_next_has_our_workers(tmp_path, own):
    resumed, following = run(tmp_path, "resumes", own)

    assert resumed == {"rows": list(range(80, 160)), "workers": [own]}
    assert (sorted(following["rows"]), following["workers"]) == (list(range(160)), [2])


@pytest.mark.slow
def test_a_checkpoint_of_a_run_with_our_workers_resumes_with_them(tmp_path):
    first, _ = run(tmp_path, "starts")

    resumed, _ = run(tmp_path, "resumes")

    assert resumed == {"rows": first["rows"][80:], "workers": [2]}


@pytest.mark.parametrize("how", [slow_row("counts"), slow_row("keeps")])
def test_a_loop_that_only_reads_before_it_trains_gets_our_workers(tmp_path, how):
    for epoch in run(tmp_path, how):
        assert (sorted(epoch["rows"]), epoch["workers"]) == (list(range(160)), [2])
