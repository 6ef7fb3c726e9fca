"""Finds the installed package that would register an unknown environment id, importing none."""

import re
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

_NEEDS_GYMNASIUM = re.compile(r"gym(nasium)?\b(?![-_])", re.IGNORECASE)


def module_that_registers(name: str) -> str | None:
    """Return the module whose import is likeliest to register the id `name`, or None.

    Packages often put their ids together from parts, so its first word counts too.
    """
    whole = re.sub(r"-v\d+$", "", name)
    first_word = re.match(r"[^/-]+(?=[/-])|[A-Z]*[a-z0-9]*", whole)
    sources = list(_registering_sources())
    for text in (whole, first_word[0] if first_word else ""):
        quoted = re.compile(f"""["']{re.escape(text)}(?![a-z])""")
        for module, source in sources:
            if text and quoted.search(source):
                return module
    return None


def _registering_sources() -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each module that registers ids, in packages for gymnasium."""
    for package in distributions():
        if package.name == "mpirl" or not any(map(_NEEDS_GYMNASIUM.match, package.requires or ())):
            continue
        for file in sorted(package.files or (), key=lambda file: len(file.parts)):
            if file.suffix == ".py" and re.search("__init__|regist", file.name):
                path = Path(file.locate())
                source = path.read_text(errors="replace") if path.exists() else ""
                if "register(" in source:
                    yield ".".join(file.with_suffix("").parts).removesuffix(".__init__"), source
