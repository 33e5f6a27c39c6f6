"""Arrays, spaces and rows to and from the messages of `marl.v1`."""
