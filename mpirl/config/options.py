"""Checks the names and values of settings from one source: flags, keywords, a file or a preset."""

import ast
import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mpirl.config.aliases import FORMULAS, NOT_SUPPORTED, Alias
from mpirl.config.nesting import require_shallow, too_deep
from mpirl.config.stable_baselines import counterpart_hint
from mpirl.errors import UsageError


@dataclass(frozen=True)
class OptionValue:
    """A setting's value as a flag, file or preset gave it, with the alias that converts it."""

    alias: Alias
    value: Any

    def __str__(self) -> str:
        return f"{self.alias.name}={reprlib.repr(self.value)}"


# One layer: the options that one source gives, by the name of the setting that each one sets.
Overrides = dict[str, OptionValue]


def check_options(
    options: Mapping[str, Any], aliases: Mapping[str, Alias], source: str = ""
) -> Overrides:
    """Validate the settings from one source, such as a file, and return them by setting name.

    Error messages begin with `source`.
    """
    try:
        layer: Overrides = {}
        for name, value in _with_overrides(options):
            option = _check_option(name.replace("-", "_"), value, aliases)
            if option is None:
                continue
            for stored in option.alias.stores:
                if stored in layer:
                    first = layer[stored].alias.name
                    raise UsageError(f"{first} and {name} both set {stored}: give only one")
                layer[stored] = option
    except UsageError as error:
        raise UsageError(f"{source}: {error}" if source else str(error)) from None
    return layer


@cache
def _cached_adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False))


def _adapter_for(hint: Any) -> TypeAdapter[Any]:
    """Return the validator of a type. Building one is slow, and many settings share a type."""
    try:
        hash(hint)
    except TypeError:  # it is annotated with something like a list
        return _cached_adapter.__wrapped__(hint)
    return _cached_adapter(hint)


def check_value(name: str, value: Any, hint: Any) -> Any:
    """Validate a setting's `value`, and convert it to the type `hint`.

    A text that does not fit the type is parsed as a JSON or Python literal, and tried again.
    """
    require_shallow(value, name)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(hint) is tuple and isinstance(value, str) and not value.startswith(("[", "(")):
        value = value.replace(",", " ").split()
    if isinstance(value, str) and value == "None" and NoneType in get_args(hint):
        return None  # as Python spells it, even where any text would do
    adapter = _adapter_for(hint)
    problems = []
    for reading in (value, literal(value, name)):
        try:
            checked = adapter.validate_python(reading)
        except ValidationError as error:
            # Of several types that a setting takes, the one that fits deepest is the one meant.
            deepest = max(error.errors(), key=lambda each: len(each["loc"]))
            problems.append(deepest["msg"].removeprefix("Input "))
            continue
        if isinstance(reading, bool) and not isinstance(checked, bool):
            break
        return checked
    if value is True or not problems:
        raise UsageError(f"{name} needs a value, and not true or false")
    if name == "env":
        problems = ["should be an id, or a function that makes a new environment for each worker"]
    if get_origin(hint) is dict:
        problems = ["""should be a JSON object, such as '{"key": 1}'"""]
    raise UsageError(f"{name}={value} is not valid: it {problems[-1]}")


def check_path(name: str, value: Any) -> Path:
    """Return the value of the setting `name` as a path, with `~` expanded."""
    text = check_value(name, value, str)
    if not text:
        raise UsageError(f"{name} is empty")
    return Path(os.path.expanduser(text))


def literal(value: Any, name: str = "a value") -> Any:
    """Parse a text as a JSON or Python literal, or else return it as it is. No code is run."""
    if isinstance(value, str):
        if value.lower() == "none":
            return None
        for parse in (json.loads, ast.literal_eval):
            try:
                parsed = parse(value)
            except (ValueError, SyntaxError, TypeError):
                continue
            except (RecursionError, MemoryError):  # the second is the overflow of Python's parser
                raise too_deep(name) from None
            require_shallow(parsed, name)
            return parsed
    return value


def _with_overrides(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """List the given settings as (name, value), with those inside baselines' `override_params`."""
    options = dict(options)
    nested = options.pop("override_params", None) or {}
    return [*options.items(), *check_value("override_params", nested, dict[str, Any]).items()]


def _check_option(name: str, value: Any, aliases: Mapping[str, Alias]) -> OptionValue | None:
    """Validate one flag's name and value. Return None for a baselines flag that can be ignored."""
    if name in aliases:
        alias = aliases[name]
        if isinstance(value, str) and (name, value) in FORMULAS:
            return OptionValue(replace(alias, translate=FORMULAS[name, value]), value)
        return OptionValue(alias, check_value(name, value, alias.hint))
    if name in NOT_SUPPORTED:
        harmless, reason = NOT_SUPPORTED[name]
        if literal(value) in (None, *harmless):
            return None
        raise UsageError(f"{name}={value} is not supported: {reason}")
    close = get_close_matches(name, aliases, n=1, cutoff=0.75)
    hint = counterpart_hint(name, aliases) or (
        f"did you mean {close[0]}?" if close else "--alg=NAME --help lists an algorithm's settings"
    )
    raise UsageError(f"unknown setting {name}; {hint}")
