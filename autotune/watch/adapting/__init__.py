"""The watcher's side of `run --adapt`: how many workers each loader should have."""
