"""Popular envs in NumPy, which step all copies at once and give upstream's results."""
