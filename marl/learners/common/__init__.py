"""What the algorithms share: networks, losses, optimisers, exploration and checkpoints."""
