"""Reads and writes policies and checkpoints as versioned files. Reading one runs no code."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from errno import EINVAL
from pathlib import Path
from typing import Any

import torch

from mpirl.errors import UsageError, one_line
from mpirl.files import Replaceable, always, replacing
from mpirl.memory import TooLargeError, reserve


class DamagedFileError(UsageError):
    """The error for a policy or checkpoint file that is missing, damaged or of another kind."""


@dataclass(frozen=True)
class FileFormat:
    """A versioned file format, such as that of checkpoints, which also reads older versions.

    `upgrades[v]` changes content of version v, in place, into version v + 1.
    """

    name: str
    version: int
    upgrades: Mapping[int, Callable[[dict[str, Any]], None]] = field(default_factory=dict)

    def write(self, path: Path, content: dict[str, Any], may_replace: Replaceable = always) -> None:
        """Write `content` to a file atomically, with the format's name and version."""
        with replacing(path, may_replace) as file:
            torch.save({"format": self.name, "version": self.version, **content}, file)

    def read(self, path: Path) -> dict[str, Any]:
        """Read and verify a file, and return its content upgraded to the current version.

        Its tensors are memory-mapped from the file.
        """
        try:
            with zipfile.ZipFile(path) as archive:  # torch does not check the checksums
                packed = [
                    part for part in archive.infolist() if part.compress_type != zipfile.ZIP_STORED
                ]
                if packed:  # which cannot be mapped; mpirl writes none
                    reserve(sum(member.file_size for member in packed), "its unpacked contents")
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except TooLargeError as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        except FileNotFoundError as error:
            raise DamagedFileError(f"the {self.name} {path} does not exist") from error
        except Exception as error:  # damage surfaces as nearly any kind of exception
            # A fault of the machine may pass. A damaged offset, though, fails as an invalid seek.
            is_system_error = getattr(error, "errno", None) not in (None, EINVAL)
            if is_system_error or isinstance(error, MemoryError):
                raise UsageError(f"cannot read {path}: {one_line(error)}") from error
            raise DamagedFileError(f"{path} is truncated, damaged or no {self.name}") from error
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise DamagedFileError(f"{path} is no {self.name}")
        if content["version"] > self.version:
            raise UsageError(
                f"{path} has format version {content['version']}, but this release reads "
                f"up to version {self.version}: upgrade mpirl"
            )
        for version in range(content["version"], self.version):
            self.upgrades[version](content)
        return content
