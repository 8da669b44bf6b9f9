"""Letting a script go round its own epochs, each shortened to a few batches."""
