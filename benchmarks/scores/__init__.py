"""The scores that the built-in learners reach, by default or with an example config."""
