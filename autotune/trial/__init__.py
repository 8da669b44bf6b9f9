"""Launched, never imported: the only code that touches torch and user code."""
