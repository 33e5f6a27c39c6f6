"""Where copies run. An env's own code runs only in workers, never in the server."""
