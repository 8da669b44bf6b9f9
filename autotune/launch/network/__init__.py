"""Keeping trials from changing anything over the network."""
