"""The operating system: files, addresses, child processes, memory, and users' modules."""
