"""Injects faults into a training match and a tournament, and checks that nothing is lost."""
