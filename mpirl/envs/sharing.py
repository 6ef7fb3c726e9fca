"""Finds out whether several instances of an environment drive one and the same simulator."""

from collections.abc import Sequence

import numpy as np

from mpirl.envs.boundary import boundary_of
from mpirl.envs.process_state import restore_callers_state
from mpirl.envs.stepping import FlatEnv

_STEPS = 3  # before the other instances come between
_TRIALS, _MOST_MISSES = 32, 5  # independent instances pass this by chance once in 17,000 times


def share_a_simulator(env: FlatEnv, others: Sequence[FlatEnv]) -> bool:
    """Tell whether several environments share a simulator, so that `others` disturb `env`.

    All of them must be reset afterwards.
    """
    if any(other.env.unwrapped is env.env.unwrapped for other in others):
        return True
    boundary = boundary_of(env.env)
    if boundary is None or not boundary.is_users_code:
        return False
    alone = _observations(env, ())
    if np.array_equal(alone, _observations(env, ())):
        is_shared = not np.array_equal(alone, _observations(env, others))
    else:
        is_shared = _follows(env, others[0])
    restore_callers_state()
    return is_shared


def _observations(env: FlatEnv, others: Sequence[FlatEnv]) -> list[np.ndarray]:
    """Return observations from a short seeded episode, with `others` reset before its last step.

    A change in the last observation shows that the environments share a simulator.
    """
    rng = np.random.default_rng(0)
    env.reset(0)
    seen = [_after_random_steps(env, rng, _STEPS)]
    for other in others:
        other.reset(1)
    return [*seen, _after_random_steps(env, rng, 1)]


def _follows(env: FlatEnv, other: FlatEnv) -> bool:
    """Tell whether `env` continues from the state of `other`, which shows a shared simulator.

    This is the test for environments whose seeded episodes do not repeat.
    """
    rng = np.random.default_rng(0)
    misses = 0
    for trial in range(_TRIALS):
        env.reset(2 * trial)
        own = _after_random_steps(env, rng, _STEPS)
        other.reset(2 * trial + 1)
        foreign = _after_random_steps(other, rng, _STEPS)
        after = _after_random_steps(env, rng, 1)
        misses += bool(np.linalg.norm(after - own) <= np.linalg.norm(after - foreign))
        if misses > _MOST_MISSES:
            return False
    return True


def _after_random_steps(env: FlatEnv, rng: np.random.Generator, steps: int) -> np.ndarray:
    """Repeat one random action for `steps` steps, and return the observation after them.

    One repeated action moves the simulator further than several different ones would.
    """
    action = env.random_action(rng)
    for _ in range(steps):
        if env.layout.mask is not None:  # the last action may be forbidden by now
            action = env.random_action(rng)
        if env.step(action).ends_episode:
            env.reset(0)
    return env.obs
