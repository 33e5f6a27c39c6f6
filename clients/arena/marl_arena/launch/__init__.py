"""The private server, and starting, placing, watching and restarting agents' processes."""
