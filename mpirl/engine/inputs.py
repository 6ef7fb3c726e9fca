"""Makes what lies between a task's observations and the networks: the normalizer and encoder."""

from dataclasses import replace

import numpy as np

from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.job import Job
from mpirl.envs.layers import optional
from mpirl.errors import UsageError
from mpirl.nets.encoders import ConvEncoder, Encoder, UsersEncoder
from mpirl.nets.factories import NetworkFactory
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.nets.recurrent import RecurrentEncoder
from mpirl.settings.networks import RECURRENT_CELLS, ArchitectureSettings
from mpirl.settings.on_policy import MemorySettings

_SQUEEZED = 64  # features of each image, where a critic gets an action beside them


def agent_views(job: Job) -> list[list[int]]:
    """Return the inputs that each agent of a PettingZoo team sees, or none for a single agent."""
    return optional(job.env.env, "robot_views")() if job.env.actions.agents else []


def make_normalizer(job: Job) -> Normalizer:
    """Make the observation normalizer that the run's settings describe."""
    rules, layout, images = InputRules.of(job.settings), job.env.layout, job.images
    if (rules.relative_goals or not rules.observe_achieved_goal) and not layout.goal_size:
        raise UsageError("relative_goals and observe_achieved_goal need an environment with goals")
    if (first := rules.relative_quaternion) is not None and first + 4 > layout.goal_size:
        raise UsageError(
            f"goal_quaternion={first} needs {first + 4} values in a goal, not {layout.goal_size}"
        )
    if images and job.encoder_choice == "pixels":
        rules = replace(rules, normalize_observations=False)
    # Weights that are shared, by an image's positions or by agents, need inputs in the same units.
    groups, views = np.arange(layout.size), agent_views(job)
    if len({*map(len, views)}) == 1:
        groups[views] = views[0]
    for image in images:
        by_channel = groups[image.columns].reshape(image.axes)
        by_channel[:] = by_channel[:1, :1, :1].copy()
    is_pooled = len(np.unique(groups)) < layout.size
    return Normalizer(layout, rules, groups if is_pooled else None).to(job.device)


def make_encoder(job: Job, normalizer: Normalizer, rng: np.random.Generator) -> Encoder | None:
    """Make the encoder that the run's settings ask for, or return None if it needs none."""
    settings, encoder = job.settings, _spatial_encoder(job, normalizer, rng)
    if cell := RECURRENT_CELLS.get(str(getattr(settings, "network", ""))):
        if not isinstance(settings, MemorySettings):
            raise UsageError(
                f"a recurrent network is for ppo and a2c; in {settings.alg}, "
                "stack the last observations with gymnasium's FrameStackObservation"
            )
        encoder = RecurrentEncoder(cell, normalizer.size, settings.memory_units, encoder, rng)
    return encoder and encoder.to(job.device)


def _spatial_encoder(job: Job, normalizer: Normalizer, rng: np.random.Generator) -> Encoder | None:
    choice, images, layout = job.encoder_choice, job.images, job.env.layout
    if callable(choice) or ":" in choice:
        kwargs = job.settings_as(ArchitectureSettings).encoder_kwargs
        leaves = layout.describe()
        if normalizer.size < layout.size:  # it drops the achieved goal
            del leaves[-2 * len(layout.goal_leaves) : -len(layout.goal_leaves)]
        with seeded_global_rngs(job, int(rng.integers(2**63))):
            return UsersEncoder(NetworkFactory.named(choice, kwargs), leaves)
    if choice not in ("auto", "cnn", "flat", "pixels"):
        raise UsageError(f"unknown encoder {choice}; use auto, flat, cnn or module:factory")
    if choice == "cnn" and not images:
        raise UsageError(
            f"cnn needs an image to read, but the observations are {job.env.env.observation_space}"
        )
    if not images:
        return None
    dtype_at = {
        part.start: leaf.dtype for leaf, part in zip(layout.leaves, layout.slices, strict=True)
    }
    is_raw = not normalizer.rules.normalize_observations
    described = [
        {"start": start, "axes": list(axes), "is_raw": is_raw and dtype_at[start] == "uint8"}
        for _, start, axes, _ in images
    ]
    listed = ", ".join(
        f"{image.name} ({image.axes.height} x {image.axes.width})" for image in images
    )
    if (note := f"convolutions read {listed}; --encoder=flat turns them off") not in job.notes:
        job.notes.append(note)
    has_action_input = hasattr(job.settings, "actor_lr") and not job.is_discrete
    return ConvEncoder(normalizer.size, described, _SQUEEZED * has_action_input, rng)
