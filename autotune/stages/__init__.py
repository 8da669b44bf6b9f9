"""The stages of a run. They join measuring to deciding, emit events and print nothing."""
