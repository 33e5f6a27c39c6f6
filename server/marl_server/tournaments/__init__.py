"""Tournaments: formats, scheduling, matches on the clock, and the store of results."""
