"""Who is better, and how sure that is: ratings, their intervals, and a sequential test."""

from marl.ratings.elo import bradley_terry

__all__ = ["bradley_terry"]
