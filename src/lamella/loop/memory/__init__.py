"""Fitting a run to the memory at hand."""
