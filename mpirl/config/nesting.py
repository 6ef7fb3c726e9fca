"""The limit on how deeply a setting's value may nest, which keeps recursive code on it safe."""

import re
from typing import Any

from mpirl.errors import UsageError

MAX_NESTING = 64  # of tables and lists in one setting's value
# A file puts tables of its own around the values, as a sweep's plan does.
MAX_FILE_NESTING = MAX_NESTING + 8

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(
    rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_FILE_NESTING}}}", re.MULTILINE
)


def require_shallow(value: Any, name: object, limit: int = MAX_NESTING) -> None:
    """Refuse a value with over `limit` levels of tables and lists, or one that holds itself."""
    level = [value]
    for _ in range(limit + 1):
        # By identity, so that a part which occurs many times is opened once.
        containers = {id(part): part for part in level if isinstance(part, dict | list | tuple)}
        if not containers:
            return
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep(name)


def require_short_keys(toml: str, name: object) -> None:
    """Refuse TOML with an overlong dotted key, for which the parser needs quadratic memory."""
    if _LONG_DOTTED_KEY.search(toml):
        raise too_deep(name)


def too_deep(name: object) -> UsageError:
    """Return the error for a setting or a file that is nested too deeply."""
    return UsageError(f"{name} is nested too deeply: a setting may have {MAX_NESTING} levels")
