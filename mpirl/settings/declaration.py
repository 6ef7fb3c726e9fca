"""How a setting is declared, and how groups of settings combine into an algorithm's class."""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, TypeVar, get_type_hints

from mpirl.settings.conditions import Conditions

T = TypeVar("T")


@dataclass(frozen=True)
class RunOf:
    """A marker for a setting whose value is the folder of an earlier run of the algorithm `alg`.

    The settings named in `inherits` then default to the values that they had in that run.
    """

    alg: str
    inherits: tuple[str, ...]


def setting(
    default: T,
    help: str,
    *,
    total: str | None = None,
    may_change_on_resume: bool = False,
    path: bool = False,
    only_with: Conditions = (),
    split_over_workers: bool = False,
    run_of: RunOf | None = None,
    in_reward_units: bool = False,
) -> T:
    """Declare a field of a settings dataclass, which makes it a flag with this `help` text.

    Args:
        total: Makes the setting count per worker, and names a second flag for the sum over all
            workers. `default` is then that sum.
        may_change_on_resume: Marks a setting that does not alter the experiment.
        path: Makes the value an absolute path, since a resume may start in another directory.
        only_with: What the setting needs in order to have an effect. Where that is missing, a
            flag for the setting is refused.
        split_over_workers: Marks a count for the whole job, which the user may only set to a
            multiple of the number of workers.
        run_of: Marks the folder of an earlier run, from which some defaults come.
        in_reward_units: Marks a value that is meant in the units of the environment's rewards. A
            run that is given one does not normalize its rewards, unless it is told to.
    """
    metadata: dict[str, Any] = {
        "help": help,
        "total": total,
        "may_change_on_resume": may_change_on_resume,
        "path": path,
        "only_with": only_with,
        "split_over_workers": split_over_workers,
        "run_of": run_of,
        "in_reward_units": in_reward_units,
    }
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def default_of(declared: Field[Any]) -> Any:
    """Return a setting's default. For a setting that counts per worker, it is the total."""
    return declared.default_factory() if callable(declared.default_factory) else declared.default


@dataclass(frozen=True, kw_only=True)
class SettingsGroup:
    """The base of every group of settings: a dataclass that algorithms mix in by inheritance."""

    added_conditions: ClassVar[Mapping[str, Conditions]]  # the class's own `only_with`

    def __init_subclass__(
        cls,
        without: Collection["str | type[SettingsGroup]"] = (),
        only_with: Mapping[str, Conditions] | None = None,
    ) -> None:
        """Set up a subclass's inherited settings: change defaults, remove some, add conditions.

        `gamma = 0.9` in a subclass changes a default, and keeps the type and the help text.

        `without` lists inherited groups, or names of single settings, that the subclass does not
        offer as flags. They become constants with their default values. `only_with` adds
        conditions to inherited settings, by name.
        """
        cls.added_conditions = only_with or {}
        removed: set[str] = set()
        for entry in without:
            removed.update([entry] if isinstance(entry, str) else introduced_by(entry))
        hints = get_type_hints(cls, include_extras=True)
        for name, inherited in _inherited_settings(cls).items():
            value = vars(cls).get(name, inherited)
            if name in removed:
                cls.__annotations__[name] = ClassVar[Any]
                setattr(cls, name, default_of(inherited) if value is inherited else value)
            elif not isinstance(value, Field):
                cls.__annotations__[name] = hints[name]
                setattr(cls, name, setting(value, **{"help": "", **inherited.metadata}))


def introduced_by(group: type[SettingsGroup]) -> list[str]:
    """Return the names of the settings that a class adds to those that it inherits."""
    inherited = _inherited_settings(group)
    return [declared.name for declared in fields(group) if declared.name not in inherited]


def _inherited_settings(group: type) -> dict[str, Field[Any]]:
    """Return the settings of a class's bases, by name. Of two bases, the first one counts."""
    bases = [base for base in reversed(group.__bases__) if is_dataclass(base)]
    return {declared.name: declared for base in bases for declared in fields(base)}
