"""Faster layers that are swapped in for transformers' own."""
