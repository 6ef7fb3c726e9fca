"""Measures, in a few random episodes, the facts of a task on which a run's settings depend."""

from dataclasses import dataclass

import numpy as np

from mpirl.envs.boundary import time_limit
from mpirl.envs.goals import GoalTask, random_episodes
from mpirl.envs.process_state import restore_callers_state
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv

ORIGIN_EPISODES, ORIGIN_EPISODE_STEPS = 4, 3
GOAL_STEPS, GOAL_EPISODE_STEPS = 200, 40
_FAR = 1e4  # float32 has seven digits, so at this ratio of value to variation only three are left
_STILL = 1e-4  # a goal is at rest in a step that moves it less than this share of the way to go
_SEARCHED_RANGE = 2.0**-40, 2.0**4  # of a goal's tolerance, in typical distances to the goal
_BISECTIONS = 24


def distant_origin(env: FlatEnv, *, cautious: bool) -> list[float] | None:
    """Return what to subtract from flat observations so that float32 keeps their variation.

    That is needed for values that are far larger than their changes, such as map coordinates or
    timestamps. It returns None if the present origin will do.

    A small change may also be a simulator's jitter. So where a new origin has a price, be
    `cautious`: a value then counts only if it is far from 0 beside the other values' changes too.
    """
    layout = env.layout
    is_wide = np.repeat(
        [np.dtype(leaf.dtype).itemsize > 4 and not leaf.classes for leaf in layout.leaves],
        [leaf.size for leaf in layout.leaves],
    )
    if not is_wide.any():
        return None
    episodes = _exact_episodes(env)
    seen = np.concatenate(episodes)
    if not np.isfinite(seen).all():
        return None  # training refuses that, and says where
    change = np.concatenate([np.abs(np.diff(rows, axis=0)) for rows in episodes]).mean(axis=0)
    if layout.goal_size:  # both goals get one origin, so that their difference keeps its meaning
        exchanged = seen[:, : layout.own_size], seen[:, layout.desired], seen[:, layout.achieved]
        seen = np.vstack([seen, np.hstack(exchanged)])
        change[layout.desired] = change[layout.achieved]
    middle, spread = np.median(seen, axis=0), seen.std(axis=0)
    variation = np.where(change > 0, change, spread)
    of_others = min(variation.max(), 1) or 1  # for a value that these few steps did not change
    variation = np.where(variation > 0, variation, of_others).clip(min=cautious * of_others)
    is_far = is_wide & (np.abs(middle) > np.maximum(_FAR * variation, 10 * spread))
    return (layout.origin + np.where(is_far, middle, 0.0)).tolist() if is_far.any() else None


def _exact_episodes(env: FlatEnv) -> list[np.ndarray]:
    """Return the flat observations of some short random episodes, in float64."""
    rng, episodes, env = np.random.default_rng(0), [], env.renamed(env.name)
    for seed in range(ORIGIN_EPISODES):
        seen, ends = [_exact(env.layout, env.env.reset(seed=seed)[0])], [False]
        while len(seen) <= ORIGIN_EPISODE_STEPS and not any(ends):
            env.obs = seen[-1]  # for its mask
            observation, _, *ends, _ = env.env.step(env.actions.to_env(env.random_action(rng)))
            seen.append(_exact(env.layout, observation))
        episodes.append(np.array(seen))
    restore_callers_state()
    return episodes


def _exact(layout: ObservationLayout, observation: object) -> np.ndarray:
    flat = layout.encode(observation, np.float64).ravel()
    return flat if flat.size == layout.size else np.full(layout.size, np.nan)


@dataclass(frozen=True)
class GoalFacts:
    """What random play shows of a task with goals."""

    moving_share: float  # of the steps, those that changed the achieved goal
    # For each value of a goal, how far it may be missed without any loss of reward. It is 0 where
    # that is unknown or has no meaning, as under a dense reward.
    tolerance: np.ndarray
    time_limit: int | None
    quaternion: int | None  # the first index of four values of a goal that always have length 1

    @property
    def has_object(self) -> bool:
        """Whether the achieved goal rests until it is touched, as an object's position does."""
        return self.moving_share < 0.5


def survey_goals(env: FlatEnv) -> GoalFacts:
    """Play a task with goals at random for `GOAL_STEPS` steps, and return what that shows."""
    layout, task = env.layout, GoalTask(env)
    steps, _ = random_episodes(env, GOAL_STEPS, GOAL_EPISODE_STEPS)
    before, after = np.stack([s.obs for s in steps]), np.stack([s.next_obs for s in steps])
    achieved = after[:, layout.achieved]
    to_go = np.abs(before[:, layout.desired] - achieved).astype(float)
    info = task.info_fields.encode(steps[0].info)
    tolerance = _tolerance(task, achieved[0], info, to_go.max())

    unit = tolerance if tolerance.all() else np.ones_like(tolerance)
    moves = np.abs(achieved - before[:, layout.achieved]) / unit
    is_moving = moves.max(axis=1) > _STILL * (to_go / unit).max(axis=1).mean()
    quaternion = _quaternion_in(np.vstack([achieved, before[:, layout.desired]]))
    if quaternion is not None:  # a change of one of its values alone is no rotation
        tolerance[quaternion : quaternion + 4] = 0
    return GoalFacts(float(is_moving.mean()), tolerance, time_limit(env.env), quaternion)


def _quaternion_in(goals: np.ndarray) -> int | None:
    """Return where the first unit quaternion in these goals begins, if they have one."""
    for first in range(goals.shape[1] - 3):
        part = goals[:, first : first + 4]
        is_one_hot = np.isin(part, (0, 1)).all()
        if not is_one_hot and np.allclose(np.linalg.norm(part, axis=1), 1, atol=1e-3):
            return first
    return None


def _tolerance(task: GoalTask, goal: np.ndarray, info: np.ndarray, distance: float) -> np.ndarray:
    """Find by bisection how far each value of a goal may be off while the reward stays the best."""
    size = len(goal)
    unknown = np.zeros(size)
    if not distance or any(np.dtype(leaf.dtype).kind != "f" for leaf in task.layout.goal_leaves):
        return unknown
    goals, infos = np.tile(goal, (size, 1)), np.tile(info, (size, 1))

    def shortfall(offsets: np.ndarray) -> np.ndarray:
        return task.shortfall(goals, goals + np.diag(offsets), infos)

    shortest, longest = (np.full(size, distance * each) for each in _SEARCHED_RANGE)
    within, beyond = shortest, longest
    try:
        for _ in range(_BISECTIONS):
            middle = np.sqrt(within * beyond)
            is_hit = shortfall(middle) <= 0
            within, beyond = np.where(is_hit, middle, within), np.where(is_hit, beyond, middle)
        # A sparse reward drops all at once. A dense one is flat only as far as it is rounded.
        drops = shortfall(beyond) > 0.9 * shortfall(4 * beyond)
    except Exception:  # it is not made for such goals, so hindsight must not invent any either
        return unknown
    is_resolved = within > 100 * np.spacing(np.abs(goal))
    return np.where(drops & is_resolved & (within > shortest), within, 0.0)
