"""`python -m marl_client.simulator`: serves any Python env from a process of its own."""
