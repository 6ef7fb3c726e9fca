"""Reads and writes the datasets in Minari's local store, which $MINARI_DATASETS_PATH names."""

import math
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.datasets.episodes import Episodes, join_episodes, with_last_observations
from mpirl.datasets.files import layout_from_json, require_size
from mpirl.datasets.matching import space_from_leaves
from mpirl.datasets.minari_specs import changing_wrappers, spec_as_json, task_of_specs
from mpirl.envs.actions import Actions, actions_of
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.errors import UsageError, one_line
from mpirl.logger.formats import require_extra

_MPIRL_KEY = "mpirl"  # in a dataset's metadata, holds what Minari has no field for
_TASK_FIELDS = ("env", "env_kwargs", "eval_env_kwargs")


def _minari() -> Any:
    """Import the optional package `minari`, or say how to install it."""
    for package in ("minari", "h5py"):
        require_extra(package, "a Minari dataset", "minari")
    import minari

    return minari


def _hdf5_name(key: str) -> str:
    """Escape a key so that HDF5 takes it for one array: a slash or a lone dot would be a group."""
    escaped = key.replace("%", "%25").replace("/", "%2F")
    return {"": "%", ".": "%2E"}.get(escaped, escaped)


def _stored_leaves(layout: ObservationLayout) -> tuple[Leaf, ...]:
    """Describe each array of an observation, with its keys escaped as they are in a Minari file."""
    space = space_from_leaves(layout.leaves)

    def stored_path(leaf: Leaf) -> Iterator[str | int]:
        part: Any = space
        for key in leaf.path:
            yield key if isinstance(part, spaces.Tuple) else _hdf5_name(str(key))
            part = part[key]

    return tuple(replace(leaf, path=tuple(stored_path(leaf))) for leaf in layout.leaves)


def from_minari(name: str, note: Callable[[str], None]) -> Episodes:
    """Read a dataset from Minari's store, with its environment's options and time limit.

    `note` is called with anything that the user should be told.
    """
    minari = _minari()
    try:
        dataset = minari.load_dataset(name, download=False)
        episodes = _read_dataset(dataset, f"minari:{name}")
    except UsageError:
        raise
    except Exception as error:  # damage surfaces as nearly any kind of exception
        raise UsageError(f"cannot read the Minari dataset {name}: {one_line(error)}") from error
    spec = dataset.env_spec
    if own := dataset.storage.metadata.get(_MPIRL_KEY):
        task_ids = np.array(own["task_ids"]) if own["task_ids"] else None
        task = {field: own[field] for field in _TASK_FIELDS if field in own}
        episodes = replace(episodes, task_ids=task_ids, **task)
    elif spec is not None:
        task = task_of_specs(spec, dataset._eval_env_spec)
        if wrappers := changing_wrappers(spec):
            note(
                f"minari:{name} was recorded in {spec.id} with {task['env_kwargs']} under "
                f"{', '.join(wrappers)}. No id names that, so policies are tested only if you "
                "give --env=module:function, with a function that makes it"
            )
        else:
            episodes = replace(episodes, **task)
    return episodes.checked(f"minari:{name}")


def _read_dataset(dataset: Any, source: str) -> Episodes:
    """Read all steps of an open Minari dataset. `source` is its name in errors."""
    own = dataset.storage.metadata.get(_MPIRL_KEY, {})
    if "observations" in own:
        layout = layout_from_json(own["observations"])
        leaves = _stored_leaves(layout)
    else:
        layout = ObservationLayout.of(dataset.observation_space)
        leaves = layout.leaves
    if dataset.total_steps == 0:
        raise UsageError(f"{source} holds no steps")
    step_bytes = sum(np.dtype(leaf.dtype).itemsize * math.prod(leaf.shape) for leaf in leaves)
    require_size((dataset.total_steps + dataset.total_episodes) * step_bytes, source)
    space = actions_of(dataset.action_space)
    episodes = join_episodes(
        [
            _read_episode(episode, layout, leaves, space)
            for episode in dataset.iterate_episodes()
            if len(episode.rewards)
        ]
    )
    info_keys = {_hdf5_name(key): key for key in own.get("infos", [])}
    return replace(episodes, infos={info_keys.get(k, k): v for k, v in episodes.infos.items()})


def _read_episode(
    episode: Any, layout: ObservationLayout, leaves: tuple[Leaf, ...], space: Actions
) -> Episodes:
    """Convert a Minari episode to mpirl's format, split wherever it terminates or is truncated."""
    terminations, truncations = episode.terminations != 0, episode.truncations != 0
    truncations[-1] |= not terminations[-1]
    observations = [reduce(getitem, leaf.path, episode.observations) for leaf in leaves]
    last = terminations | truncations
    steps = len(episode.rewards)
    if any(len(values) != steps + 1 for values in observations):
        raise ValueError(f"episode {episode.id} does not have one more observation than steps")
    return Episodes(
        layout=layout,
        action_space=space,
        observations=[with_last_observations(each[:-1], each[1:], last) for each in observations],
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=terminations,
        truncations=truncations,
        infos=dict(_step_infos(episode.infos or {}, steps)),
    )


def _step_infos(
    infos: Mapping[str, Any], steps: int, prefix: str = ""
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the values of each field of `infos` that has one number for each step.

    Most fields begin with one more value, that of the reset, which is dropped.
    """
    for key, values in infos.items():
        if isinstance(values, Mapping):  # also what HDF5 makes of a key with a slash
            yield from _step_infos(values, steps, f"{prefix}{key}/")
        elif np.shape(values) in ((steps,), (steps + 1,)) and values.dtype.kind in "biuf":
            yield prefix + key, values[-steps:]


def to_minari(name: str, episodes: Episodes) -> None:
    """Write episodes as a new dataset into Minari's store. A fault leaves none of it behind."""
    minari = _minari()
    from minari.dataset.minari_dataset import parse_dataset_id

    if episodes.rewards is None:
        raise UsageError("Minari needs rewards, which the dataset lacks: give --env")
    try:
        parse_dataset_id(name)  # Minari would make the folder first
    except (TypeError, ValueError):
        raise UsageError(f"{name!r} is no Minari id, such as name-v0 or group/name-v0") from None
    space = space_from_leaves(_stored_leaves(episodes.layout))
    metadata = _metadata(episodes)
    try:
        with warnings.catch_warnings(action="ignore"):  # it asks for an author and a link
            # Without episodes, so that the folder is known to be ours before anything can fail.
            storage = minari.create_dataset_from_buffers(
                name,
                [],
                observation_space=space,
                action_space=episodes.action_space.space(),
                jpeg_encoding=False,
            ).storage
        try:
            storage.update_metadata(metadata)
            storage.update_episodes(_buffers(episodes, space))
        except BaseException:
            shutil.rmtree(storage.data_path.parent)
            raise
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot write the Minari dataset {name}: {one_line(error)}") from error


def _metadata(episodes: Episodes) -> dict[str, Any]:
    """Return the metadata to store with a Minari dataset.

    It holds the environments' specs, and all that a conversion back to mpirl's format needs.
    """
    own = {field: getattr(episodes, field) for field in _TASK_FIELDS}
    own["task_ids"] = None if episodes.task_ids is None else episodes.task_ids.tolist()
    own["observations"] = episodes.layout.describe()
    own["infos"] = list(episodes.infos)
    specs = {"env_spec": spec_as_json(episodes.env, episodes.env_kwargs)}
    if episodes.eval_env_kwargs:
        tested = {**episodes.env_kwargs, **episodes.eval_env_kwargs}
        specs["eval_env_spec"] = spec_as_json(episodes.env, tested)
    return {_MPIRL_KEY: own} | {key: spec for key, spec in specs.items() if spec}


def _buffers(episodes: Episodes, space: spaces.Space[Any]) -> Iterator[Any]:
    """Yield each episode as one of Minari's `EpisodeBuffer`s, with nested observations."""
    from minari.data_collector import EpisodeBuffer

    paths = [leaf.path for leaf in _stored_leaves(episodes.layout)]
    by_path = dict(zip(paths, episodes.observations, strict=True))

    def nested(part: spaces.Space[Any], rows: slice, path: tuple[Any, ...] = ()) -> Any:
        if isinstance(part, spaces.Dict):
            return {key: nested(inner, rows, (*path, key)) for key, inner in part.items()}
        if isinstance(part, spaces.Tuple):
            return tuple(nested(inner, rows, (*path, i)) for i, inner in enumerate(part))
        return by_path[path][rows]

    for number, (start, end) in enumerate(zip([0, *episodes.ends], episodes.ends, strict=False)):
        columns = ("actions", "rewards", "terminations", "truncations")
        yield EpisodeBuffer(
            id=number,
            observations=nested(space, slice(start + number, end + number + 1)),
            infos={
                _hdf5_name(key): np.insert(values[start:end], 0, 0)
                for key, values in episodes.infos.items()
            },
            **{name: getattr(episodes, name)[start:end] for name in columns},
        )
