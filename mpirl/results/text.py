"""Turning users' names and values into text that is safe to show on one line."""

import json
import sys
from typing import Any


def printable(text: str) -> str:
    """Replace line breaks, terminal codes and undecodable bytes by backslash escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def setting_text(value: Any) -> str:
    """Return a setting's value as it would be written after its flag."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return printable(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)


def note(text: str) -> None:
    """Tell the user something on stderr, which keeps a table on stdout fit for a pipe."""
    print(f"mpirl: {printable(text)}", file=sys.stderr, flush=True)
