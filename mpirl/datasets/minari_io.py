"""To and from the datasets in Minari's local store, which $MINARI_DATASETS_PATH names."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mpirl.datasets.episodes import Episodes, joined
from mpirl.datasets.files import MAX_UNPACKED_BYTES
from mpirl.datasets.matching import space_of
from mpirl.envs.actions import actions_of
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError, one_line
from mpirl.logger.formats import require_extra

_OWN = "mpirl"  # the key in the metadata for what Minari has no field for


def _minari() -> Any:
    for package in ("minari", "h5py"):
        require_extra(package, "a Minari dataset", "minari")
    import minari

    return minari


def from_minari(name: str) -> Episodes:
    minari = _minari()
    try:
        dataset = minari.load_dataset(name, download=False)
    except Exception as error:
        raise UsageError(f"cannot read the Minari dataset {name}: {one_line(error)}") from error
    layout = ObservationLayout.of(dataset.observation_space)
    step_bytes = sum(np.dtype(x.dtype).itemsize * np.prod(x.shape) for x in layout.leaves)
    if not 0 < dataset.total_steps * step_bytes <= MAX_UNPACKED_BYTES:
        raise UsageError(f"minari:{name} is empty, or above {MAX_UNPACKED_BYTES // 2**30} GiB")
    space = actions_of(dataset.action_space)
    episodes = joined([_read(episode, layout, space) for episode in dataset.iterate_episodes()])
    spec = dataset.env_spec
    own = dataset.storage.metadata.get(_OWN) or {"env": spec and spec.id}
    task_ids = np.array(own["task_ids"]) if own.get("task_ids") else None
    episodes = replace(
        episodes, env=own["env"], env_kwargs=own.get("env_kwargs", {}), task_ids=task_ids
    )
    return episodes.checked(f"minari:{name}")


def _read(episode: Any, layout: ObservationLayout, space: Any) -> Episodes:
    steps = len(episode.rewards)
    last = np.arange(steps) == steps - 1
    terminated, truncated = bool(episode.terminations[-1]), bool(episode.truncations[-1])
    infos = (episode.infos or {}).items()
    return Episodes(
        layout=layout,
        action_space=space,
        observations=[reduce(getitem, leaf.path, episode.observations) for leaf in layout.leaves],
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=last & terminated,
        truncations=last & (truncated or not terminated),
        # Minari's begin with the info of the reset.
        infos={
            key: values[-steps:]
            for key, values in infos
            if np.shape(values) in ((steps,), (steps + 1,)) and values.dtype.kind in "biuf"
        },
    )


def to_minari(name: str, episodes: Episodes) -> None:
    minari = _minari()
    if episodes.rewards is None:
        raise UsageError("Minari needs rewards, which the dataset lacks: give --env")
    space = space_of(episodes.layout.leaves)
    known = episodes.env in gymnasium.registry and not episodes.env_kwargs
    try:
        with warnings.catch_warnings(action="ignore"):  # it asks for an author and a link
            dataset = minari.create_dataset_from_buffers(
                name,
                list(_buffers(episodes, space)),
                env=episodes.env if known else None,
                observation_space=space,
                action_space=episodes.action_space.space(),
                jpeg_encoding=False,
            )
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot write the Minari dataset {name}: {one_line(error)}") from error
    task_ids = None if episodes.task_ids is None else episodes.task_ids.tolist()
    own = {"env": episodes.env, "env_kwargs": episodes.env_kwargs, "task_ids": task_ids}
    dataset.storage.update_metadata({_OWN: own})


def _buffers(episodes: Episodes, space: spaces.Space[Any]) -> Iterator[Any]:
    from minari.data_collector import EpisodeBuffer

    paths = [leaf.path for leaf in episodes.layout.leaves]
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
            infos={k: np.insert(values[start:end], 0, 0) for k, values in episodes.infos.items()},
            **{name: getattr(episodes, name)[start:end] for name in columns},
        )
