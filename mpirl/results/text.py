"""Users' names and values, as text that is safe to show on one line."""

import json
import sys
from typing import Any


def printable(text: str) -> str:
    """Line breaks, terminal codes and undecodable bytes become backslash escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shown(value: Any) -> str:
    """A setting's value, as its flag would be written."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return printable(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)


def note(text: str) -> None:
    print(f"mpirl: {printable(text)}", file=sys.stderr, flush=True)
