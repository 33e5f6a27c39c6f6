def act(observation, mask):
    return mask.nonzero()[0][-1]
