"""`marl train` and `marl agent`: the config, the plan, resuming, and evaluation while training."""
