"""Worker processes, which run all of an env's code, and the runners that step a match on them."""
