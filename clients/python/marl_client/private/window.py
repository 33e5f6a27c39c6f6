"""The window for `render_mode="human"`, which opens on the client and not on the server."""

import numpy as np
import pygame

from marl.batch import Array


class Window:
    def __init__(self, title: str, frames_per_second: float) -> None:
        pygame.display.init()
        pygame.display.set_caption(title)
        self._clock, self._frames_per_second = pygame.time.Clock(), frames_per_second

    def show(self, frame: Array) -> None:
        picture = pygame.surfarray.make_surface(np.swapaxes(frame, 0, 1))
        pygame.display.init()  # Again, since closing another env's window ends this one too.
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != picture.get_size():
            screen = pygame.display.set_mode(picture.get_size())
        screen.blit(picture, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(self._frames_per_second)

    def close(self) -> None:
        pygame.display.quit()
