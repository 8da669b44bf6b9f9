"""Telling what a piece of network traffic would do. Pure, and of the standard library only."""
