"""Reads files of settings in TOML or JSON, and writes the params.json of a run."""

import importlib.metadata
import json
import platform
import shlex
import sys
import tomllib
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from mpirl.config.aliases import total_of
from mpirl.config.nesting import MAX_FILE_NESTING, require_shallow, require_short_keys, too_deep
from mpirl.envs.making import env_name
from mpirl.errors import UsageError
from mpirl.files import replacing
from mpirl.mpi.world import World
from mpirl.settings import Settings
from mpirl.settings.networks import NETWORK_SOURCES, importable_name

PARAMS = "params.json"
PARAMS_VERSION = 1
# What params.json holds beside the settings.
RECORD_KEYS = (
    "format_version",
    "totals",
    "from_num_env",
    "ranks",
    "command",
    "versions",
    "live_normalizers",
    "measured",
)
NOT_SAVED = "<not saved: "
MAX_CONFIG_BYTES = 16 * 2**20
_PACKAGES = ("mpirl", "torch", "numpy", "mpi4py", "gymnasium", "gymnasium-robotics", "mujoco")


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML file, a file that ends in .json, or the params.json in a run folder."""
    if path.is_dir():
        path /= PARAMS
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES // 2**20} MiB")
        if path.suffix.lower() == ".json":
            options = json.loads(data, object_pairs_hook=_without_repeats)
        else:
            text = data.decode("utf-8-sig")
            require_short_keys(text, path)
            options = tomllib.loads(text)
    except UsageError:
        raise
    except RecursionError:
        raise too_deep(path) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot read {path}: save it as UTF-8 text") from error
    except ValueError as error:
        kind = "JSON" if path.suffix.lower() == ".json" else "TOML"
        raise UsageError(f"cannot read {path} as {kind}: {error}") from error
    require_shallow(options, path, MAX_FILE_NESTING)
    if not isinstance(options, dict):
        raise UsageError(f"{path} must hold an object of settings")
    version = options.get("format_version", PARAMS_VERSION)
    if str(version) != str(PARAMS_VERSION):
        raise UsageError(
            f"{path} has format version {version}, but this release reads "
            f"up to version {PARAMS_VERSION}: upgrade mpirl"
        )
    return options


def with_newer_settings(params: dict[str, Any]) -> dict[str, Any]:
    """Add to a run's stored settings those that came later, with the values that do what it did.

    For all that are not listed here, that is the default.
    """
    had_convolutions = "dueling" in params and params.get("network") != "mlp"  # as dqn had
    return {
        "seek_novelty": False,
        "observation_origin": None,
        "goal_quaternion": None,
        "curiosity_standardize_pixels": False,
        "action_masks": False,
        "encoder": "pixels" if had_convolutions else "flat",
        "random_shift": 0,
        "initial_std": 1.0,
    } | params


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} appears {count} times")
    return dict(pairs)


def plain(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values, just as they will be read back from params.json."""

    def as_json(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return str(value) if isinstance(value, Path) else f"{NOT_SAVED}{type(value).__name__}>"

    values = vars(settings) | {"env": env_name(settings.env)}
    for name in NETWORK_SOURCES:
        if callable(values.get(name)):
            values[name] = importable_name(values[name]) or values[name]
    return json.loads(json.dumps(values, default=as_json, skipkeys=True))


def totals(settings: Settings) -> dict[str, float]:
    """Return the sum over all workers of each per-worker setting, by the name of its total flag."""
    return {
        total: total_of(setting.name, getattr(settings, setting.name), settings.workers)
        for setting in fields(settings)
        if (total := setting.metadata.get("total"))
    }


def has_live_normalizers(folder: Path) -> bool:
    """Tell whether a stored run learned behind gymnasium's normalizing wrappers, if it had any.

    Its networks expect their output, so they stay on for it. The oldest runs do not record this,
    and all of them did.
    """
    return (folder / PARAMS).exists() and read_config(folder).get("live_normalizers", True)


def write_params(
    folder: Path, settings: Settings, world: World, num_env: int | None, measured: list[str]
) -> None:
    """Write params.json: the run's settings, and a record of how it was launched.

    `measured` names the settings whose values were derived from the task.
    """
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    record = {
        "format_version": PARAMS_VERSION,
        "totals": totals(settings),
        "from_num_env": num_env,
        "measured": measured,
        "ranks": world.size,
        "command": shlex.join(sys.orig_argv),
        "live_normalizers": settings.resume and has_live_normalizers(folder),
        "versions": versions | {"python": platform.python_version(), "mpi": world.library},
    }
    with replacing(folder / PARAMS) as file:
        file.write(json.dumps(plain(settings) | record, indent=2).encode() + b"\n")
