"""Ticks, seats, teams and snapshots. Nothing here touches a socket."""
