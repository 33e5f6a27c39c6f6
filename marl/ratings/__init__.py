"""Elo ratings, their confidence intervals, and a sequential test."""

from marl.ratings.elo import bradley_terry

__all__ = ["bradley_terry"]
