"""The scores that the built-in learners reach with their default settings."""
