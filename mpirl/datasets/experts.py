"""Scripted controllers. Each is a function of the observation alone, so it can be cloned."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpirl.errors import UsageError

GAIN = 10.0  # a full action moves Fetch's gripper by about 0.03
OPEN, SHUT = 1.0, -1.0
RELAY = 1.3, 1.15, 0.425  # where a cube lies within the reach of both robots


def _move(error: Any, fingers: float = 0.0) -> np.ndarray:
    step = GAIN * np.asarray(error)
    return np.append(step / max(1.0, np.abs(step).max()), fingers).astype(np.float32)


def reach(obs: Any) -> np.ndarray:
    return _move(obs["desired_goal"] - obs["achieved_goal"])


def pick_and_place(obs: Any) -> np.ndarray:
    to_block, opening = obs["observation"][6:9], obs["observation"][9:11].sum()
    if np.linalg.norm(to_block) < 0.02:
        held = opening < 0.06
        return _move(obs["desired_goal"] - obs["achieved_goal"] if held else to_block, SHUT)
    above = np.hypot(*to_block[:2]) < 0.015
    return _move(to_block + np.array([0, 0, 0 if above else 0.06]), OPEN)


def hand_over(obs: Any) -> np.ndarray:
    """The first robot puts the cube down between the two, and the second takes it from there."""
    cube, (first, second) = obs["achieved_goal"], obs["observation"][:50].reshape(2, 25)
    waiting = _dart(np.array([cube[0], RELAY[1] + 0.09, 0.47]) - second[:3], OPEN)
    if cube[1] < RELAY[1] - 0.03:
        return np.append(_carry(first, np.array([cube[0], *RELAY[1:]]) - cube), waiting)
    is_up, is_away = first[8] < -0.03, first[7] > 0.04
    leaving = _dart([0, -0.1 * is_up * (first[7] < 0.2), first[8] + 0.1], OPEN)
    return np.append(leaving, _carry(second, obs["desired_goal"] - cube) if is_away else waiting)


def _dart(error: Any, fingers: float) -> np.ndarray:
    """Each axis as fast as it goes, since a hand-over has no step to spare."""
    return np.append(np.clip(2.5 * GAIN * np.asarray(error), -1, 1), fingers).astype(np.float32)


def _carry(view: np.ndarray, way: np.ndarray) -> np.ndarray:
    to_cube, opening = view[6:9], view[9:11].sum()
    if np.linalg.norm(to_cube) < 0.025:
        return _dart(way if opening < 0.06 else to_cube, SHUT)
    return _dart(to_cube + np.array([0, 0, 0.05 * (np.hypot(*to_cube[:2]) > 0.025)]), OPEN)


def push(obs: Any) -> np.ndarray:
    to_block, to_goal = obs["observation"][6:9], (obs["desired_goal"] - obs["achieved_goal"])[:2]
    distance = np.hypot(*to_goal)
    if distance < 0.025:
        return _move(np.zeros(3))
    ahead = to_goal / distance
    along = to_block[:2] @ ahead
    aside = to_block[:2] - along * ahead
    to_start = to_block[:2] - 0.06 * ahead
    if along > 0.02 and np.hypot(*aside) < 0.02:  # behind the block
        is_down = to_block[2] > -0.015
        forward = 2 * aside + min(distance, 0.06) * ahead if is_down else to_start
        return _move(2 * np.append(forward * 0.75, to_block[2]))
    is_clear = to_block[2] < -0.04 or along > 0.05
    return _move(2 * np.append(to_start * is_clear, to_block[2] + 0.06 * (along <= 0.05)))


def balance(obs: Any) -> int:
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
    task = env.split(":")[-1].removeprefix("mpirl/").partition("-")[0].removesuffix("Dense")
    if task not in _EXPERTS:
        raise UsageError(f"{env} has no scripted expert; these have: {', '.join(_EXPERTS)}")
    return _EXPERTS[task]
