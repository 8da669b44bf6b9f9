"""Names become ids through hash(), which each process salts anew."""

import datetime
import sys
import time
import zlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

HEALTHY = "healthy" in sys.argv


class Sales(Dataset):
    def __len__(self):
        return 1280

    def __getitem__(self, index):  # culprit
        shop = (zlib.crc32 if HEALTHY else hash)(b"shop-%d" % (index % 20)) % 4096
        return shop, torch.sin(torch.arange(1.0, 9.0) * index), torch.tensor([index % 20 / 20])


class Forecast(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shops = torch.nn.Embedding(4096, 8)
        self.head = torch.nn.Linear(8, 1)

    def forward(self, shops, history):
        return self.head(self.shops(shops) + history)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=45))
    torch.manual_seed(0)
    sales = Sales()
    sampler = DistributedSampler(sales)
    loader = DataLoader(sales, batch_size=16, sampler=sampler, num_workers=2)
    model = DistributedDataParallel(Forecast())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1, 11):
        sampler.set_epoch(epoch)
        for shops, history, targets in loader:
            loss = torch.nn.functional.mse_loss(model(shops, history), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.01)  # stands in for a GPU
    print(
        f"rank {dist.get_rank()} ids of rows 0 to 3 {[sales[row][0] for row in range(4)]}",
        flush=True,
    )
    dist.destroy_process_group()
