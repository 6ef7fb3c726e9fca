"""These functions make environments that render, and take their frames as RGB arrays."""

import os
import sys
import warnings
from collections.abc import Callable
from ctypes.util import find_library
from functools import cache
from typing import Any

import gymnasium
import numpy as np

from mpirl.envs.layers import Env
from mpirl.errors import UsageError, one_line
from mpirl.logger.formats import require_extra

PIXELS, TEXT = "rgb_array", "ansi"
NO_DISPLAY = (
    "there is no display for a window: use ssh -X, or record a policy with --video=clip.mp4"
)
_GL_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}  # neither needs a display
_GL_CURE = (
    "install EGL (Debian: libegl1 libgl1-mesa-dri) and unset MUJOCO_GL, "
    "or install OSMesa (Debian: libosmesa6) and export MUJOCO_GL=osmesa"
)


def has_display() -> bool:
    """Tell whether a window can be opened, as far as the environment variables show."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def make_drawing_env(name: str, make: Callable[..., Env], *, prefer_text: bool = False) -> Env:
    """Make an environment that draws pixels or text. `make` takes the keyword `render_mode`."""
    backend = os.environ.get("MUJOCO_GL", "")
    if backend in _GL_LIBRARIES and not find_library(_GL_LIBRARIES[backend]):
        raise UsageError(f"MUJOCO_GL={backend}, but that library is missing: {_GL_CURE}")
    env = make()
    if env.render_mode in (PIXELS, TEXT):
        return env
    env.close()
    for mode in (TEXT, PIXELS) if prefer_text else (PIXELS, TEXT):
        if mode in env.metadata.get("render_modes", ()):
            return make(render_mode=mode)
    raise UsageError(f"{name} cannot draw: its metadata['render_modes'] has no {PIXELS} or {TEXT}")


def check_drawing(env: Env) -> None:
    """Reset the environment and render a first frame, to report a missing library at once."""
    uses_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
    if uses_mujoco:
        _prepare_mujoco()
    if not has_display():  # or pygame complains as it looks for one, and for a sound card
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    env.reset(seed=0)
    try:
        with warnings.catch_warnings(action="ignore"):
            take_frame(env)
    except gymnasium.error.DependencyNotInstalled as error:
        require_extra("pygame", "drawing this environment", "video")
        raise UsageError(f"cannot draw: {error}") from error
    except Exception as error:
        if not uses_mujoco:
            raise
        raise UsageError(f"MuJoCo cannot draw: {_GL_CURE}. It said: {one_line(error)}") from error


def take_frame(env: Env) -> np.ndarray:
    """Render the environment's current state as uint8, shape [height, width, 3]."""
    drawn: Any = env.render()
    if env.render_mode == TEXT:
        from mpirl.playback.text_frames import text_frame  # training need not load matplotlib

        return text_frame(str(drawn))
    frame = np.asarray(drawn)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4):
        got = "None" if drawn is None else f"{frame.dtype} of shape {frame.shape}"
        raise UsageError(f"render() must return uint8 of shape (height, width, 3), not {got}")
    return frame[..., :3]


def frame_rate(env: Env) -> float:
    """Return the frames per second that the environment declares, or 30."""
    return env.metadata.get("render_fps") or 30


@cache
def _prepare_mujoco() -> None:
    if "MUJOCO_GL" not in os.environ:  # its default needs a display
        found = (name for name, library in _GL_LIBRARIES.items() if find_library(library))
        os.environ["MUJOCO_GL"] = next(found, "glfw")
    report = sys.unraisablehook

    def report_all_but_gl(unraisable: Any) -> None:
        """Report an unraisable exception, unless it comes from the destructor of a GL context.

        A GL context that failed, or that outlives its library, raises as it is collected.
        """
        method = getattr(unraisable.object, "__qualname__", "")
        if method not in ("OffScreenViewer.__del__", "GLContext.__del__"):
            report(unraisable)

    sys.unraisablehook = report_all_but_gl
