"""Rows become transitions here, and transitions are stored and sampled."""
