"""Runs: the folders that training writes."""
