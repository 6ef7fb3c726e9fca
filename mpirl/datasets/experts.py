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
RELAY = 1.1  # the y at which the second of two robots takes the cube over

# Parts of a Fetch robot's observation.
_GRIPPER = slice(0, 3)
_TO_BLOCK = slice(6, 9)  # the way from the gripper to the block
_FINGERS = slice(9, 11)
_HOLDING_WIDTH = 0.06  # fingers that are closer together than this have closed on the block
_BAR_REACH = 0.264  # from the long bar's middle to a shut gripper that touches its end
_SQUEEZE = 0.4  # the action with which each robot presses on the long bar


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


def stack(obs: Any) -> np.ndarray:
    """Solve FetchStack: put each block on its goal, from the lowest up, and keep hold of the last.

    Between blocks, the gripper travels above the highest goal.
    """
    blocks, goals = obs["achieved_goal"].reshape(-1, 3), obs["desired_goal"].reshape(-1, 3)
    gripper, fingers = obs["observation"][_GRIPPER], obs["observation"][3 + 2 * blocks.size :][:2]
    *lower, last = np.argsort(goals[:, 2].round(2), kind="stable")
    ways = goals - blocks
    misplaced = (i for i in lower if np.hypot(*ways[i, :2]) > 0.035 or abs(ways[i, 2]) > 0.01)
    block = next(misplaced, last)
    is_shut = fingers.sum() < _HOLDING_WIDTH
    to_block = blocks[block] - gripper
    if np.linalg.norm(to_block) < 0.02:
        return _move_straight(_arc(ways[block], 0.04) if is_shut else to_block, SHUT)
    if is_shut and np.linalg.norm(blocks - gripper, axis=1).min() < 0.02:  # it lets go of one
        return _move_straight(np.zeros(3), OPEN)
    return _move_straight(_arc(to_block, goals[lower, 2].max() + 0.06 - blocks[block, 2]), OPEN)


def _arc(way: np.ndarray, height: float) -> np.ndarray:
    """Return the next part of a way that passes `height` above its end, and comes straight down."""
    if np.hypot(*way[:2]) < 0.015:
        return 2 * way
    rise = way[2] + height
    return 2 * np.append(way[:2] if rise < 0.03 else np.zeros(2), rise)


def hand_over(obs: Any) -> np.ndarray:
    """Solve FetchHandOver: one robot pushes the cube to the middle, and the other takes it on.

    Both move as fast as they can, since an episode has few steps to spare.
    """
    cube = obs["achieved_goal"]
    first, second = obs["observation"][:50].reshape(2, 25)  # each robot's own observation
    if cube[1] < RELAY:
        waiting = _move_fast(np.array([cube[0], RELAY + 0.11, 0.475]) - second[_GRIPPER], OPEN)
        return np.append(_push_along_y(first[_TO_BLOCK]), waiting)
    leaving = _move_fast([0, RELAY - 0.25 - first[1], 0], SHUT)
    return np.append(leaving, _carry(second, obs["desired_goal"] - cube))


def _push_along_y(to_cube: np.ndarray) -> np.ndarray:
    """Return one robot's action for getting behind the cube and then pushing it along y."""
    across, ahead, above = to_cube
    if ahead > 0.03 and abs(across) < 0.02:
        is_down = above > -0.03
        return _move_fast([1.5 * across, 0.05 if is_down else ahead - 0.05, above], SHUT)
    height = 0.0 if ahead > 0.045 else 0.06
    return _move_fast([across, ahead - 0.055, above + height], SHUT)


def _carry(robot_obs: np.ndarray, way: np.ndarray) -> np.ndarray:
    """Return one robot's action for grasping the cube and then carrying it along `way`."""
    to_cube = robot_obs[_TO_BLOCK]
    distance = np.linalg.norm(to_cube)
    if distance < 0.035 and robot_obs[_FINGERS].sum() < _HOLDING_WIDTH:
        return _move_fast(way, SHUT)
    if distance < 0.025:
        return _move_fast(to_cube, SHUT)
    height = 0.05 if np.hypot(*to_cube[:2]) > 0.025 else 0.0
    return _move_fast(to_cube + np.array([0, 0, height]), OPEN)


def long_bar(obs: Any) -> np.ndarray:
    """Carry FetchLongBar's bar: the robots press on its two ends, and then move it together.

    Their fingers open along the bar, so neither can grasp it. Only friction holds it, and it may
    slip on the way to a pose that is far away or steeply tilted.
    """
    pose, goal = obs["achieved_goal"], obs["desired_goal"]
    grippers, axis = obs["observation"][:50].reshape(2, 25)[:, _GRIPPER], _long_axis(pose[3:])
    outwards = np.stack([-axis, axis])
    to_ends = pose[:3] + _BAR_REACH * outwards - grippers
    off_axis = to_ends - np.outer(to_ends @ axis, axis)
    astray = np.linalg.norm(off_axis, axis=1).max()
    slack = (grippers[1] - grippers[0]) @ axis - 2 * _BAR_REACH
    is_lifted = pose[2] > 0.435
    if (is_lifted and slack < 0.03) or (slack < 0.004 and astray < 0.025):
        turn = np.cross(np.cross(axis, _long_axis(goal[3:])), _BAR_REACH * outwards)
        carry = 12 * (goal[:3] - pose[:3] + 3 * turn)
        motion = carry / max(1.0, 2.5 * np.abs(carry).max()) + 5 * off_axis - _SQUEEZE * outwards
    elif slack < 0.05 and astray < 0.012:
        motion = 20 * off_axis - _SQUEEZE * outwards
    else:  # each passes over the bar, and comes down beyond its end
        way = to_ends + 0.015 * outwards
        way[np.hypot(way[:, 0], way[:, 1]) > 0.013, 2] += 0.05
        motion = 2.5 * GAIN * way
    return np.column_stack([motion.clip(-1, 1), [SHUT, SHUT]]).ravel().astype(np.float32)


def _long_axis(quaternion: np.ndarray) -> np.ndarray:
    """Return the direction of the bar, which is the y axis turned by its quaternion."""
    w, x, y, z = quaternion
    return np.array([2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)])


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
    **dict.fromkeys(("FetchStack2", "FetchStack3", "FetchStack4"), stack),
    "FetchHandOver": hand_over,
    "FetchLongBar": long_bar,
    "CartPole": balance,
}


def expert_for(env: str) -> Callable[[Any], Any]:
    """Return the scripted controller for the environment of this id, whatever its version."""
    task = env.split(":")[-1].removeprefix("mpirl/").partition("-")[0].removesuffix("Dense")
    if task not in _EXPERTS:
        raise UsageError(f"{env} has no scripted expert; there is one for {', '.join(_EXPERTS)}")
    return _EXPERTS[task]
