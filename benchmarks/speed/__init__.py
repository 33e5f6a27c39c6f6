"""Our speed beside that of peers, measured in one run. docs/speed.md gives the method."""
