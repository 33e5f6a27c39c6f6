def act(observation, mask):
    return mask.argmax()
