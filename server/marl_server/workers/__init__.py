"""Where copies run. Envs are built and stepped only in workers, never in the server."""
