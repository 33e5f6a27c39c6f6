"""`marl check`: whether an env, a client, or a bot on an env keeps the rules."""
