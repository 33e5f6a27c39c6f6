"""The Python client: connect to a server, play seats of its matches, and use its tables."""

from marl_client.client import Client, connect
from marl_client.tables import Table

__all__ = ["Client", "Table", "connect"]
