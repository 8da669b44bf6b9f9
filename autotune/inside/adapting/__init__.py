"""The trainer's side of `run --adapt`: changing a live loader's workers, and whether it may."""
