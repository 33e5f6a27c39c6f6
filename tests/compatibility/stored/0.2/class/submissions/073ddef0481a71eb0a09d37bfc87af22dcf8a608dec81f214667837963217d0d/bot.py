def act(observation, mask):
    return 4
