"""How an env is told that it broke a rule of its own interface."""


class BrokenRule(Exception):
    """Says what the env did. Whoever catches it adds which env, and in which episode."""
