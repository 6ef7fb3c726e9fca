"""Writes and reads mpirl's episode file, an .npz of numeric arrays with a header in JSON.

Reading one runs no code.
"""

import json
import shlex
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mpirl.datasets.episodes import Episodes, observation_keys
from mpirl.envs.actions import described_actions
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError, one_line
from mpirl.files import Replaceable, always, writing
from mpirl.mpi.watchdog import extended_timeout

FORMAT = "mpirl episodes"
VERSION = 1
MAX_UNPACKED_BYTES = 16 * 2**30
# The bytes with which files of these formats begin.
_PICKLE = b"\x80"
_HDF5 = b"\x89HDF\r\n\x1a\n"


def save_episodes(path: Path, episodes: Episodes, may_replace: Replaceable = always) -> None:
    """Write an episode file, whole or not at all."""
    header = {
        "format": FORMAT,
        "version": VERSION,
        "env": episodes.env,
        "env_kwargs": episodes.env_kwargs,
        "eval_env_kwargs": episodes.eval_env_kwargs,
        "observations": episodes.layout.describe(),
        "actions": episodes.action_space.describe(),
    }
    arrays: dict[str, Any] = episodes.arrays() | {"header": np.array(json.dumps(header))}
    if sum(values.nbytes for values in arrays.values()) > MAX_UNPACKED_BYTES:
        raise UsageError(f"{path} would hold more than {MAX_UNPACKED_BYTES // 2**30} GiB")
    with writing(path, may_replace) as file:
        np.savez_compressed(file, **arrays)


def require_size(size: int, source: object) -> None:
    """Refuse a dataset of `size` bytes that is above the limit, before any of it is read."""
    if size > MAX_UNPACKED_BYTES:
        raise UsageError(
            f"{source} would unpack to {size / 2**30:,.1f} GiB; "
            f"the limit is {MAX_UNPACKED_BYTES // 2**30} GiB"
        )


def convert_command(source: object, *flags: str) -> str:
    """Return the `mpirl convert` command that an error message suggests, quoted for a shell."""
    output = f"{Path(str(source)).stem}-episodes.npz"
    return shlex.join(["mpirl", "convert", str(source), output, *flags])


def is_hdf5(path: Path) -> bool:
    """Tell whether a file is HDF5, by its first bytes. For an unreadable file, return False."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_HDF5)) == _HDF5
    return False


def pickle_refusal(path: Path) -> UsageError:
    """Return the error for a pickled file, which is loaded only with --allow_pickle."""
    return UsageError(
        f"{path} is pickled, and loading it can run code; if you trust it, run: "
        + convert_command(path, "--allow_pickle")
    )


@contextmanager
def open_npz(path: Path, *, allow_pickle: bool = False) -> Iterator[Mapping[str, Any]]:
    """Open any .npz and yield its arrays, each of which is unpacked when it is asked for.

    Any fault, also within the block, becomes a one-line `UsageError` that names the file.
    """
    if is_hdf5(path):
        raise UsageError(f"{path} is HDF5, and no episode file: try {convert_command(path)}")
    try:
        with path.open("rb") as file, extended_timeout():
            if file.peek(1)[:1] == _PICKLE:
                if not allow_pickle:
                    raise pickle_refusal(path)
            else:
                members = zipfile.ZipFile(file).infolist()
                require_size(sum(member.file_size for member in members), path)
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
            raise pickle_refusal(path) from error
        raise UsageError(
            f"{path} is empty, truncated or no .npz of episodes: {one_line(error)}"
        ) from error


def _header(path: Path, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Check the header of an episode file, and return it as fields of `Episodes`."""
    if "header" not in arrays:
        if "acs" in arrays:  # baselines' demonstrations
            raise pickle_refusal(path)
        raise UsageError(
            f"{path} lacks the key header, so it is no episode file: try {convert_command(path)}"
        )
    header = json.loads(arrays["header"].item())
    if header["format"] != FORMAT:
        raise UsageError(f"{path} is no episode file")
    if header["version"] > VERSION:
        raise UsageError(
            f"{path} has format version {header['version']}, but this release reads "
            f"up to version {VERSION}: upgrade mpirl"
        )
    return {
        "layout": layout_from_json(header["observations"]),
        "action_space": described_actions(header["actions"]),
        "env": header["env"],
        "env_kwargs": header["env_kwargs"],
        "eval_env_kwargs": header.get("eval_env_kwargs", {}),
    }


def layout_from_json(description: list[dict[str, Any]]) -> ObservationLayout:
    """Rebuild an observation layout from its description, in which JSON made lists of tuples."""
    leaves = [
        {key: tuple(value) if isinstance(value, list) else value for key, value in leaf.items()}
        for leaf in description
    ]
    return ObservationLayout.from_description(leaves)


def read_header(path: Path) -> dict[str, Any]:
    """Return an episode file's spaces and environment, without unpacking its steps."""
    with open_npz(path) as arrays:
        return _header(path, arrays)


def load_episodes(path: Path) -> Episodes:
    """Read an episode file, and validate its arrays."""
    with open_npz(path) as arrays:
        header = _header(path, arrays)
        header |= {name: arrays.get(name) for name in ("rewards", "task_ids")}
        episodes = Episodes(
            observations=[arrays[key] for key in observation_keys(header["layout"])],
            infos={k.removeprefix("infos."): arrays[k] for k in arrays if k.startswith("infos.")},
            **{name: arrays[name] for name in ("actions", "terminations", "truncations")},
            **header,
        )
    return episodes.checked(path)


def checksum(path: Path) -> int:
    """Return a checksum of an episode file's content, without unpacking it.

    It is made from the checksums that the zip archive stores for its members.
    """
    with zipfile.ZipFile(path) as archive:
        members = [(member.filename, member.CRC) for member in archive.infolist()]
    return zlib.crc32(repr(members).encode())
