"""Naming, building and loading an agent."""
