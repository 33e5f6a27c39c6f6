"""Always the lowest legal move, in any game that has a mask."""


def act(observation, mask):
    return int(mask.argmax())
