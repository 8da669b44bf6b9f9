"""Running an unmodified training script as a trial."""
