"""Fitting a named model, and its step, to the data as the user wrote it."""
