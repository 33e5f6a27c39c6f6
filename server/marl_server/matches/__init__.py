"""Matches: the tick loop, players, teams and snapshots. Nothing here touches a socket."""
