"""The supervisor: starts trial processes and watches them from outside, without torch."""
