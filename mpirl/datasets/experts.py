"""Scripted controllers that solve some tasks, for recording demonstrations.

Each is a function of the observation alone, so that behaviour cloning can learn it. Distances are
in metres. An action of a Fetch robot is the gripper's motion in x, y and z, and then its fingers'.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpirl.errors import UsageError

GAIN = 10.0  # action per metre still to go; a full action moves Fetch's gripper by about 0.03
OPEN, SHUT = 1.0, -1.0  # actions of the fingers
RELAY = 1.3, 1.15, 0.425  # where a cube lies within the reach of both robots

# Parts of a Fetch robot's observation.
_GRIPPER = slice(0, 3)
_TO_BLOCK = slice(6, 9)  # the way from the gripper to the block
_FINGERS = slice(9, 11)
_HOLDING_WIDTH = 0.06  # fingers that are closer together than this have closed on the block


def _move_straight(way: Any, fingers: float = 0.0) -> np.ndarray:
    """Return the action that moves the gripper in a straight line along `way`."""
    step = GAIN * np.asarray(way)
    return np.append(step / max(1.0, np.abs(step).max()), fingers).astype(np.float32)


def _move_fast(way: Any, fingers: float) -> np.ndarray:
    """Return the action that moves the gripper by `way` soonest, with each axis at full speed."""
    return np.append(np.clip(2.5 * GAIN * np.asarray(way), -1, 1), fingers).astype(np.float32)


def reach(obs: Any) -> np.ndarray:
    """Solve FetchReach: move the gripper straight to the goal."""
    return _move_straight(obs["desired_goal"] - obs["achieved_goal"])


def pick_and_place(obs: Any) -> np.ndarray:
    """Solve FetchPickAndPlace: hover over the block, descend, grasp it and carry it to the goal."""
    to_block = obs["observation"][_TO_BLOCK]
    if np.linalg.norm(to_block) < 0.02:
        is_held = obs["observation"][_FINGERS].sum() < _HOLDING_WIDTH
        way = obs["desired_goal"] - obs["achieved_goal"] if is_held else to_block
        return _move_straight(way, SHUT)
    is_above = np.hypot(*to_block[:2]) < 0.015
    height = 0 if is_above else 0.06
    return _move_straight(to_block + np.array([0, 0, height]), OPEN)


def hand_over(obs: Any) -> np.ndarray:
    """Solve FetchHandOver: one robot puts the cube down between the two, and the other takes it.

    Both move as fast as they can, since an episode has no step to spare.
    """
    cube = obs["achieved_goal"]
    first, second = obs["observation"][:50].reshape(2, 25)  # each robot's own observation
    beside_relay = np.array([cube[0], RELAY[1] + 0.09, 0.47])
    waiting = _move_fast(beside_relay - second[_GRIPPER], OPEN)
    if cube[1] < RELAY[1] - 0.03:  # the cube has not yet arrived between the robots
        to_relay = np.array([cube[0], *RELAY[1:]]) - cube
        return np.append(_carry(first, to_relay), waiting)

    # The first robot rises and backs away. Once it is clear, the second takes over.
    _, cube_ahead, cube_above = first[_TO_BLOCK]
    is_up = cube_above < -0.03
    backwards = -0.1 if is_up and cube_ahead < 0.2 else 0.0
    leaving = _move_fast([0, backwards, cube_above + 0.1], OPEN)
    is_clear = cube_ahead > 0.04
    return np.append(leaving, _carry(second, obs["desired_goal"] - cube) if is_clear else waiting)


def _carry(robot_obs: np.ndarray, way: np.ndarray) -> np.ndarray:
    """Return one robot's action for grasping the cube and then carrying it along `way`."""
    to_cube = robot_obs[_TO_BLOCK]
    if np.linalg.norm(to_cube) < 0.025:
        is_held = robot_obs[_FINGERS].sum() < _HOLDING_WIDTH
        return _move_fast(way if is_held else to_cube, SHUT)
    height = 0.05 if np.hypot(*to_cube[:2]) > 0.025 else 0.0
    return _move_fast(to_cube + np.array([0, 0, height]), OPEN)


def push(obs: Any) -> np.ndarray:
    """Solve FetchPush: pass over the block, come down behind it and push it to the goal."""
    to_block = obs["observation"][_TO_BLOCK]
    to_goal = (obs["desired_goal"] - obs["achieved_goal"])[:2]
    distance = np.hypot(*to_goal)
    if distance < 0.025:
        return _move_straight(np.zeros(3))
    direction = to_goal / distance
    # The way to the block, split into its parts along the push and across it.
    along = to_block[:2] @ direction
    across = to_block[:2] - along * direction
    to_start = to_block[:2] - 0.06 * direction  # a push starts from behind the block
    is_behind = along > 0.02 and np.hypot(*across) < 0.02
    if is_behind:
        is_down = to_block[2] > -0.015
        forward = 2 * across + min(distance, 0.06) * direction if is_down else to_start
        return _move_straight(2 * np.append(forward * 0.75, to_block[2]))
    is_past_block = along > 0.05
    is_above_block = to_block[2] < -0.04
    sideways = to_start if is_above_block or is_past_block else np.zeros(2)
    height = np.where(is_past_block, 0.0, 0.06)
    return _move_straight(2 * np.append(sideways, to_block[2] + height))


def balance(obs: Any) -> int:
    """Solve CartPole: push the cart towards the side to which the pole is about to lean."""
    _, speed, angle, spin = obs
    return int(angle + 0.5 * spin + 0.05 * speed > 0)


_EXPERTS = {
    "FetchReach": reach,
    "FetchPush": push,
    "FetchPickAndPlace": pick_and_place,
    "FetchHandOver": hand_over,
    "CartPole": balance,
}


def expert_for(env: str) -> Callable[[Any], Any]:
    """Return the scripted controller for the environment of this id, whatever its version."""
    task = env.split(":")[-1].removeprefix("mpirl/").partition("-")[0].removesuffix("Dense")
    if task not in _EXPERTS:
        raise UsageError(f"{env} has no scripted expert; there is one for {', '.join(_EXPERTS)}")
    return _EXPERTS[task]
