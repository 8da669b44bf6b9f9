"""Judge loader settings on a workload whose epoch is too long to wait for.

    python steady.py full_size:images full_size:image_model '{"batch_size": 256}' '{...}'

Each settings object runs in its own process, one after another. The clock starts once every
worker has delivered two batches, and stops on a whole round of workers.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from referee import Settings, build, resolve
from torch.utils.data import DataLoader, IterableDataset


def _train(dataset_spec: str, model_spec: str, settings: Settings, seconds: float) -> float:
    collate = settings.pop("collate", None)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)  # All settings meet the same slow samples.
    dataset, model = build(dataset_spec), build(model_spec)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(dataset, shuffle=not isinstance(dataset, IterableDataset), **settings)
    loader.collate_fn = resolve(collate) if collate else loader.collate_fn
    one_round = max(loader.num_workers, 1)
    start, samples = 0.0, 0
    for step, (inputs, labels, *_) in enumerate(loader, 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        samples += len(labels)
        if step == 2 * one_round:
            start, samples = time.perf_counter(), 0
        elif start and step % one_round == 0 and time.perf_counter() - start > seconds:
            # Not `break`: leaving the loop first waits seconds for workers that do not persist.
            return samples / (time.perf_counter() - start)
    return samples / (time.perf_counter() - start)


def measure(dataset: str, model: str, settings: Settings, seconds: float = 40) -> float:
    """Return steady samples per second."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_train, dataset, model, settings, seconds).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("model")
    parser.add_argument("settings", nargs="+", type=json.loads)
    parser.add_argument("--seconds", type=float, default=40)
    args = parser.parse_args()
    sys.path.insert(0, "")
    for settings in args.settings:
        rate = measure(args.dataset, args.model, settings, args.seconds)
        print(json.dumps({"settings": settings, "samples_per_s": round(rate, 1)}), flush=True)


if __name__ == "__main__":
    main()
