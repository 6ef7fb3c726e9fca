"""The episode file: an .npz of numeric arrays, with a header in JSON. Reading it runs no code."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mpirl.datasets.episodes import Episodes, key_of
from mpirl.envs.actions import described_actions
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError, one_line
from mpirl.files import writing
from mpirl.mpi.watchdog import extended_timeout

FORMAT, VERSION = "mpirl episodes", 1
MAX_UNPACKED_BYTES = 16 * 2**30
_PICKLE = b"\x80"  # the first byte of one


def save_episodes(path: Path, episodes: Episodes) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "env": episodes.env,
        "env_kwargs": episodes.env_kwargs,
        "observations": episodes.layout.describe(),
        "actions": episodes.action_space.describe(),
    }
    arrays: dict[str, Any] = episodes.arrays() | {"header": np.array(json.dumps(header))}
    if sum(values.nbytes for values in arrays.values()) > MAX_UNPACKED_BYTES:
        raise UsageError(f"{path} would hold more than {MAX_UNPACKED_BYTES // 2**30} GiB")
    with writing(path) as file:
        np.savez_compressed(file, **arrays)


def require_new(path: Path) -> None:
    """Refuse now what would overwrite a file, or fail when the work is done."""
    if path.exists():
        raise UsageError(f"{path} exists, and no file is overwritten: choose another name")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write to {path}: {folder} is no folder that can be written")


def needs_pickle(path: Path) -> UsageError:
    return UsageError(
        f"{path} is pickled, and loading it can run code; if you trust it, run: "
        f"mpirl convert {path} {path.stem}-episodes.npz --allow_pickle"
    )


@contextmanager
def opened(path: Path, *, allow_pickle: bool = False) -> Iterator[Mapping[str, Any]]:
    """The arrays of any .npz, each unpacked when it is asked for. Faults become one line."""
    try:
        with path.open("rb") as file, extended_timeout():
            if file.peek(1)[:1] == _PICKLE:
                if not allow_pickle:
                    raise needs_pickle(path)
            else:
                size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
                if size > MAX_UNPACKED_BYTES:
                    raise UsageError(
                        f"{path} would unpack to {size / 2**30:,.1f} GiB; "
                        f"the limit is {MAX_UNPACKED_BYTES // 2**30}"
                    )
            file.seek(0)
            yield np.load(file, allow_pickle=allow_pickle)
    except UsageError:
        raise
    except KeyError as error:
        missing = str(error.args[0]).removesuffix(" is not a file in the archive")
        raise UsageError(f"{path} lacks the key {missing}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # damage surfaces as nearly any kind of exception
        if "allow_pickle=False" in str(error):
            raise needs_pickle(path) from error
        raise UsageError(
            f"{path} is empty, truncated or no .npz of episodes: {one_line(error)}"
        ) from error


def _header(path: Path, arrays: Mapping[str, Any]) -> dict[str, Any]:
    if "header" not in arrays:
        if "acs" in arrays:  # baselines' demonstrations
            raise needs_pickle(path)
        raise UsageError(
            f"{path} lacks the key header, so it is no episode file: "
            f"try mpirl convert {path} {path.stem}-episodes.npz"
        )
    header = json.loads(arrays["header"].item())
    if header["format"] != FORMAT:
        raise UsageError(f"{path} is no episode file")
    if header["version"] > VERSION:
        raise UsageError(
            f"{path} has format version {header['version']}, but this release reads "
            f"up to version {VERSION}: upgrade mpirl"
        )
    leaves = [
        {key: tuple(value) if isinstance(value, list) else value for key, value in leaf.items()}
        for leaf in header["observations"]
    ]
    return {
        "layout": ObservationLayout.from_description(leaves),
        "action_space": described_actions(header["actions"]),
        "env": header["env"],
        "env_kwargs": header["env_kwargs"],
    }


def read_header(path: Path) -> dict[str, Any]:
    """The fields of `Episodes` that are no arrays."""
    with opened(path) as arrays:
        return _header(path, arrays)


def load_episodes(path: Path) -> Episodes:
    with opened(path) as arrays:
        header = _header(path, arrays)
        header |= {name: arrays.get(name) for name in ("rewards", "task_ids")}
        episodes = Episodes(
            observations=[arrays[key_of(leaf)] for leaf in header["layout"].leaves],
            infos={k.removeprefix("infos."): arrays[k] for k in arrays if k.startswith("infos.")},
            **{name: arrays[name] for name in ("actions", "terminations", "truncations")},
            **header,
        )
    return episodes.checked(path)


def checksum(path: Path) -> int:
    """Of the content, from the archive's own table."""
    with zipfile.ZipFile(path) as archive:
        return zlib.crc32(repr([(m.filename, m.CRC) for m in archive.infolist()]).encode())
