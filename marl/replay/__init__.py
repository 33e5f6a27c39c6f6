"""Experience replay: the buffer that users call a table, and how transitions get into it."""
