"""One client's stream and its reconnection, for matches and tournaments alike."""
