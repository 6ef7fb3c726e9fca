"""The window of `mpirl play` shows the frames, the keys and a plot of the episode's rewards."""

import os
from collections.abc import Sequence
from typing import Self

import numpy as np

from mpirl.errors import UsageError
from mpirl.playback.keyboard import QUIT, Legend
from mpirl.playback.rendering import NO_DISPLAY

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
# Otherwise SDL makes a GL context of its own current, and MuJoCo draws into that.
os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
import pygame

_HEIGHT, _WIDEST, _PANEL, _MARGIN, _LINE = 540, 1000, 310, 16, 21
_PLOT_HEIGHT, _PLOTTED_STEPS = 100, 200
_PAPER, _INK, _FAINT, _ACCENT = "#181A1F", "#E8E8E8", "#9098A3", "#56B4E9"


class Window:
    """A pygame window that shows an environment's frames beside a panel, and reports keys."""

    def __init__(self, title: str, first_frame: np.ndarray) -> None:
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UsageError(NO_DISPLAY) from error
        # SDL falls back on these without a word.
        if pygame.display.get_driver() in {"offscreen", "dummy"} - {os.getenv("SDL_VIDEODRIVER")}:
            pygame.display.quit()
            raise UsageError(NO_DISPLAY)
        pygame.font.init()
        height, width, _ = first_frame.shape
        self._view = pygame.Rect(0, 0, min(width * _HEIGHT // height, _WIDEST), _HEIGHT)
        pygame.display.set_caption(title)
        self._screen = pygame.display.set_mode((self._view.width + _PANEL, _HEIGHT))
        self._font = pygame.font.Font(None, 22)
        self.held: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pygame.display.quit()

    def next_press(self) -> str | None:
        """Return the next keyboard key that was pressed in the window, or None if there is none.

        `held` is updated only up to that key, so that no quick tap is lost.
        """
        while event := pygame.event.poll():
            if event.type == pygame.QUIT:
                return QUIT
            if event.type in (pygame.KEYDOWN, pygame.KEYUP):
                key = pygame.key.name(event.key).strip("[]")  # the keypad's 1 is [1]
                if event.type == pygame.KEYDOWN:
                    self.held.add(key)
                    return key
                self.held.discard(key)
        return None

    def draw(
        self, frame: np.ndarray, status: Sequence[str], rewards: Sequence[float], legend: Legend
    ) -> None:
        """Show a frame, and beside it the status lines, the rewards' plot and the keys' legend."""
        self._screen.fill(_PAPER)
        picture = pygame.image.frombytes(frame.tobytes(), (frame.shape[1], frame.shape[0]), "RGB")
        target = picture.get_rect().fit(self._view)
        self._screen.blit(pygame.transform.smoothscale(picture, target.size), target)
        left = self._view.right + _MARGIN
        top = _MARGIN
        for line in status:
            self._write(line, left, top, _INK)
            top += _LINE
        self._write("reward per step", left, top + 6, _FAINT)
        area = pygame.Rect(left, top + 6 + _LINE, _PANEL - 2 * _MARGIN, _PLOT_HEIGHT)
        self._plot(np.nan_to_num(rewards[-_PLOTTED_STEPS:], posinf=0, neginf=0), area)
        top = area.bottom + _MARGIN
        for keys, meaning in legend:
            self._write(keys, left, top, _ACCENT if self.held & set(keys.split()) else _INK)
            self._write(meaning, left + 100, top, _FAINT)
            top += _LINE
        pygame.display.flip()

    def _write(self, text: str, left: int, top: int, colour: str) -> None:
        self._screen.blit(self._font.render(text, True, colour), (left, top))

    def _plot(self, rewards: np.ndarray, area: pygame.Rect) -> None:
        low = rewards.min(initial=0)
        high = rewards.max(initial=0)
        if low == high:
            high += 1
        self._write(f"{high:.3g}", area.left, area.top, _FAINT)
        self._write(f"{low:.3g}", area.left, area.bottom - 14, _FAINT)
        box = pygame.Rect(area.left + 52, area.top, area.width - 52, area.height)
        pygame.draw.rect(self._screen, "#262A32", box)
        if len(rewards) > 1:
            box = box.inflate(-8, -12)
            x = box.left + np.arange(len(rewards)) * box.width / max(len(rewards) - 1, 50)
            y = box.bottom - (rewards - low) / (high - low) * box.height
            pygame.draw.lines(self._screen, _ACCENT, False, np.column_stack([x, y]).tolist(), 2)
