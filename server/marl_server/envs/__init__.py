"""The catalogue, and every kind of env behind one batch interface."""
