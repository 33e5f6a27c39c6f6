"""Finding, building and stepping envs of every kind, behind one batched interface."""
