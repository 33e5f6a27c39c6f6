"""The server's replay buffers: their names, their memory budget and their files."""
