"""What the network guard costs a dataset that waits for its server.

    python benchmarks/guarded_reads.py

Each client reads from a mock server on loopback, with and without the guard. The medians count.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "lab"))

import clients  # noqa: E402
import servers  # noqa: E402

from autotune.core.job import Job  # noqa: E402
from autotune.launch.network.guard import NetworkGuard  # noqa: E402
from autotune.launch.process_tree import ProcessTree  # noqa: E402

READER = """
import statistics, sys, time, clients

class Objects:
    def __len__(self): return 1000
    def __getitem__(self, index): return getattr(clients, sys.argv[1]).read(sys.argv[2], index)

def timed(index):
    started = time.perf_counter()
    Objects()[index]
    return time.perf_counter() - started

print(statistics.median(map(timed, range(int(sys.argv[3])))))
"""


def seconds(command, env, is_guarded):
    guard, tree = NetworkGuard(Job()), ProcessTree()
    try:
        if is_guarded:
            guard.start(tree, command, env, ROOT)
        else:
            tree.start(command, env, ROOT)
        while tree.exit_status() is None:
            time.sleep(0.1)
        return float(tree.output_since(0))
    finally:
        tree.close()
        guard.close()


def rate_kept(client, authority, options):
    serving = servers.web_server if client in clients.OVER_HTTP else servers.line_server
    env = servers.trusting(authority) | {"PYTHONPATH": os.pathsep.join([sys.path[0], str(ROOT)])}
    with serving(authority, delay_s=options.delay_ms / 1000) as server:
        command = [sys.executable, "-c", READER, client.__name__, server.url, str(options.reads)]
        with ThreadPoolExecutor(2) as pool:  # at the same time, so that both meet the same noise
            alone, guarded = pool.map(partial(seconds, command, env), (False, True))
    return alone / guarded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, default=10)
    parser.add_argument("--reads", type=int, default=200)
    options = parser.parse_args()
    print("| Client | Rate under the guard, plain | Over TLS |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for client in [*clients.OVER_HTTP, clients.RawSocket, clients.Native]:
            authorities = [None] if client is clients.Native else [None, Path(folder, "ca.pem")]
            shares = [f"{rate_kept(client, one, options):.3f}" for one in authorities]
            print("|", " | ".join([client.__name__, *shares]), "|", flush=True)


if __name__ == "__main__":
    main()
