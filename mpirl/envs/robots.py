"""Imports gymnasium-robotics without the release notes that it would print on every rank."""

import contextlib
import io

with contextlib.redirect_stderr(io.StringIO()):
    from gymnasium_robotics.envs import fetch
    from gymnasium_robotics.envs import shadow_dexterous_hand as hand
    from gymnasium_robotics.utils import mujoco_utils, rotations

__all__ = ["fetch", "hand", "mujoco_utils", "rotations"]
