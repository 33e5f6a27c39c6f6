"""Tournaments: who plays whom, the matches in which they do, and the store of results."""
