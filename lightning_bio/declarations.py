"""The `planned_for` marker, which tells the planner that a fast path may replace an override."""

import inspect
from collections.abc import Collection
from functools import cache

_MARKER_ATTRIBUTE = "is_planned_for"


def planned_for[Code](code: Code) -> Code:
    """Declare that every training path reproduces `code`, a method or each method of a class.

    The marker is not inherited: an override in a subclass is a new function, and is unmarked.
    """
    functions = vars(code).values() if isinstance(code, type) else [code]
    for function in functions:
        if inspect.isfunction(function):
            setattr(function, _MARKER_ATTRIBUTE, True)
    return code


def is_planned_for(method: object) -> bool:
    return getattr(method, _MARKER_ATTRIBUTE, False)


def find_unplanned_override(
    instance: object, base: type, ignored_names: Collection[str] = ()
) -> str | None:
    """Return the name of a method of `base` that `instance` overrides without `planned_for`.

    An override may be an instance attribute, or be defined by any class outside the MRO of `base`.
    """
    base_methods = _collect_methods(base)
    instance_type = type(instance)
    overrides = {name: value for name, value in vars(instance).items() if name in base_methods}
    for ancestor in instance_type.__mro__:
        if ancestor not in base.__mro__:
            names = (name for name in vars(ancestor) if name in base_methods)
            overrides = {name: getattr(instance_type, name) for name in names} | overrides
    for name, method in overrides.items():
        is_override = method is not base_methods[name]
        if is_override and name not in ignored_names and not is_planned_for(method):
            return name
    return None


@cache
def _collect_methods(base: type) -> dict[str, object]:
    """Return the methods and properties of `base`, with no special method but `__call__`."""
    members = inspect.getmembers(
        base, lambda member: inspect.isfunction(member) or isinstance(member, property)
    )
    return {
        name: member for name, member in members if name == "__call__" or not name.startswith("__")
    }
