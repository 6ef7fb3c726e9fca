"""Derives settings from a new run's task: the recipe for its kind, and values in its own units."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpirl.config.aliases import DividedCount
from mpirl.config.final_values import FinalValues
from mpirl.config.presets import GOALS, IMAGES, MASKS, OBJECT_GOALS, TEAM
from mpirl.config.sources import ORIGIN, Sources
from mpirl.envs.boundary import boundary_of, is_vector_row
from mpirl.envs.goals import has_goals
from mpirl.envs.images import find_images
from mpirl.envs.stepping import FlatEnv
from mpirl.envs.survey import GOAL_STEPS, GoalFacts, distant_origin, survey_goals
from mpirl.errors import UsageError
from mpirl.settings import STAND_IN
from mpirl.settings.networks import ArchitectureSettings

_HORIZON = 0.4  # 1/(1-gamma), as a share of the time limit
_GAMMA_RANGE = 0.9, 0.99
_NOISE_LENGTH = 0.7  # of the noise on a hindsight goal, as a share of the task's tolerance
_LEAST_NSTEPS = 16  # a shorter rollout leaves nearly all of an advantage to the value network


@dataclass(frozen=True)
class TaskOptions:
    """The settings that were derived from a run's task, with lines for the banner on why."""

    options: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def options_from_task(sources: Sources, values: FinalValues, env: FlatEnv) -> TaskOptions:
    """Play some random steps in `env` if the settings that no source gives depend on the task.

    `values` are the settings as the other sources have them.
    """
    derived = TaskOptions()
    if not sources.is_new_task or values["env"] == STAND_IN:
        return derived
    if ORIGIN in values.options:
        env = env.with_origin(values[ORIGIN])
    is_fork = values["init_from"] is not None  # a new origin costs it the old run's networks
    if _may_move_origin(sources, values, env) and (origin := distant_origin(env, cautious=is_fork)):
        env = env.with_origin(origin)
        derived.options[ORIGIN] = origin
        derived.notes.append(
            "some observed values are too far from 0 for float32, so observation_origin is "
            "subtracted first"
        )
    is_by_kind = GOALS in sources.recipes or values["preset"] in (GOALS, OBJECT_GOALS)
    # Also without hindsight, so that a comparison of the two has all else equal.
    if is_by_kind and has_goals(env):
        try:
            _add_goal_recipe(derived, survey_goals(env), choose=GOALS in sources.recipes)
        except UsageError:
            if values["replay_strategy"] != "none":
                raise  # other runs need no compute_reward that works
    if is_vector_row(env.env):
        _add_vector_recipe(derived, values)
    kinds = {
        TEAM: (bool(env.actions.agents), "the task is one for several agents"),
        IMAGES: (_sees_images(sources, values, env), "an observation holds an image"),
        MASKS: (env.layout.mask is not None, "the task masks its actions"),
    }
    for preset, (fits, reason) in kinds.items():
        if fits and preset in sources.recipes and "preset" not in derived.options:
            _choose(derived, preset, reason)
    return derived


def _add_vector_recipe(derived: TaskOptions, values: FinalValues) -> None:
    """Fit the counts whose totals would be too thinly spread over a vector environment's rows."""
    tests = values.options["n_test_rollouts"]
    asked = tests.alias.translate(tests.value, values)
    if isinstance(asked, DividedCount) and asked.total % asked.parts:
        derived.options["most_test_rollouts"] = asked.total
    if "nsteps" in values.options and values["nsteps"] < _LEAST_NSTEPS:
        derived.options["nsteps"] = _LEAST_NSTEPS


def _choose(derived: TaskOptions, preset: str, reason: str) -> None:
    derived.options["preset"] = preset
    derived.notes.append(
        f"the preset {preset} is chosen since {reason}; --preset=none gives the bare defaults"
    )


def _sees_images(sources: Sources, values: FinalValues, env: FlatEnv) -> bool:
    algorithm = sources.algorithm
    if not issubclass(algorithm, ArchitectureSettings) or "encoder" not in values.options:
        return False
    encoder = algorithm.encoder_for(values["encoder"], values["network"])
    return encoder != "flat" and bool(find_images(env.env, env.layout))


def _may_move_origin(sources: Sources, values: FinalValues, env: FlatEnv) -> bool:
    """Tell whether the origin is still open, and nothing needs the observations' raw values."""
    boundary, layers = boundary_of(env.env), sources.layers
    is_open = ORIGIN in values.options and ORIGIN not in layers.typed_by_user | layers.loaded_policy
    if not (is_open and boundary is not None and boundary.is_users_code):
        return False
    return values["normalize_observations"] and values["clip_obs"] is None


def _add_goal_recipe(derived: TaskOptions, facts: GoalFacts, *, choose: bool) -> None:
    options = derived.options
    if choose:
        kind = "an object that rests until it is touched" if facts.has_object else "the agent's own"
        moved = f"moved in {facts.moving_share:.0%} of {GOAL_STEPS} random steps"
        preset = OBJECT_GOALS if facts.has_object else GOALS
        _choose(derived, preset, f"the achieved goal {moved}, like {kind}")
    if facts.time_limit is not None:
        gamma = np.clip(1 - 1 / (_HORIZON * facts.time_limit), *_GAMMA_RANGE)
        options["gamma"] = round(float(gamma), 4)
    if facts.tolerance.any():
        noise = _NOISE_LENGTH * facts.tolerance / math.sqrt(len(facts.tolerance))
        is_round = np.allclose(noise, noise[0], rtol=0.01, atol=0)
        options["goal_noise"] = float(noise.mean()) if is_round else noise.tolist()
    if facts.quaternion is not None:
        options["goal_quaternion"] = facts.quaternion
        derived.notes.append(f"the goals hold a quaternion at index {facts.quaternion}")
    if measured := [name for name in ("gamma", "goal_noise") if name in options]:
        listed = (
            f"{name} {np.array2string(np.array(options[name]), precision=4)}" for name in measured
        )
        derived.notes.append(
            f"unless given, the task's time limit and tolerance set {' and '.join(listed)}"
        )
