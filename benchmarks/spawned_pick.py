"""Judge a pick where every process takes seconds to start, as under Wine.

It tunes `workloads:Light`, and has the referee run the pick and its rivals in turns.
It exits 1 if the pick has under 0.95 of the best rate, or this healthy dataset gets a finding.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "lab"))

DATASET, MODEL, BATCH_SIZE = "workloads:Light", "workloads:fast_device", 32
RIVAL_WORKERS, ROUNDS, LEAST_SHARE = (0, 2, 3, 4, 6), 15, 0.95


def main():
    import referee

    import autotune

    record = autotune.profile(DATASET, model=MODEL, batch_size=BATCH_SIZE)
    print(f"Tuning took {record.duration_s:.0f} s: {record.dataloader}")
    false = [one for one in record.findings if one.severity != "info" and one.code != "noisy"]
    print("False findings:", [finding.message for finding in false], flush=True)
    rivals = [
        {"batch_size": BATCH_SIZE, "num_workers": count, "persistent_workers": count > 0}
        for count in RIVAL_WORKERS
    ]
    entrants = [record.dataloader, *rivals]
    rates = referee.compare_side_by_side(DATASET, MODEL, entrants, ROUNDS)
    for settings, rate in zip(entrants, rates, strict=True):
        print(f"{rate:7.0f} samples/s  {settings}")
    print(f"The pick, first above, has {rates[0] / max(rates):.3f} of the best rate.", flush=True)
    return int(bool(false) or rates[0] < LEAST_SHARE * max(rates))


if __name__ == "__main__":
    sys.exit(main())
