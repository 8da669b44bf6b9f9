"""Healthy. Two ranks hold unequal shares of a stream, and agree at each step whether to stop."""

import datetime
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Shards(IterableDataset):
    def __init__(self, rank, ranks):
        self.shards = list(range(7))[rank::ranks]

    def __iter__(self):
        worker = get_worker_info()
        for shard in self.shards[worker.id :: worker.num_workers] if worker else self.shards:
            for row in range(shard * 640, (shard + 1) * 640):
                yield torch.sin(torch.arange(1.0, 9.0) * row), row % 2


def while_all_have_data(loader):
    batches = iter(loader)
    while True:
        batch = next(batches, None)
        has_data = torch.tensor(int(batch is not None))
        dist.all_reduce(has_data, dist.ReduceOp.MIN)
        if not has_data:
            return
        yield batch


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=45))
    loader = DataLoader(
        Shards(dist.get_rank(), dist.get_world_size()), batch_size=16, num_workers=2
    )
    model = DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        steps = 0
        for inputs, labels in while_all_have_data(loader):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            time.sleep(0.01)  # stands in for a GPU
        print(f"rank {dist.get_rank()} epoch {epoch} steps {steps}", flush=True)
        dist.barrier()
    dist.destroy_process_group()
