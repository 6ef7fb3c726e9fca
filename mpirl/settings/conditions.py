"""The conditions under which a setting has an effect.

Each is declared once, beside its setting. From there it reaches the check of a user's flags, the
banner, `--help` and the page of settings.
"""

from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass
from typing import Any


@dataclass(frozen=True)
class Condition:
    """A condition under which a setting has an effect, such as another flag being on.

    `text` completes "It has an effect only with", and `holds` gets the run's settings.
    """

    text: str
    holds: Callable[[Any], bool]


class EnvCondition(Condition):
    """A condition on the environment under which a setting has an effect.

    Its `holds` gets the run's `Job`.
    """


Conditions = Condition | tuple[Condition, ...]  # all of them must hold


def _each(conditions: Conditions) -> tuple[Condition, ...]:
    return conditions if isinstance(conditions, tuple) else (conditions,)


def conditions_of(algorithm: type, setting: Field[Any]) -> Iterator[Condition]:
    """Yield the conditions under which a setting has an effect in an algorithm.

    The setting's own come first, and then those that the algorithm's classes add.
    """
    yield from _each(setting.metadata.get("only_with", ()))
    for base in reversed(algorithm.__mro__):
        yield from _each(vars(base).get("added_conditions", {}).get(setting.name, ()))


def unmet_condition(settings: Any, setting: Field[Any], job: Any = None) -> Condition | None:
    """Return the first condition that keeps a setting from having an effect, or else None.

    Without a `job`, conditions on the environment are taken to hold.
    """
    for condition in conditions_of(type(settings), setting):
        subject = job if isinstance(condition, EnvCondition) else settings
        if subject is not None and not condition.holds(subject):
            return condition
    return None
