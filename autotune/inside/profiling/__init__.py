"""Finding where the time of loading goes."""
