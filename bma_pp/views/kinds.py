"""Telling results apart without importing their classes, some of which load PyMC."""

from bma_pp.errors import BmaError


def kind_of(result: object, caller: str, *accepted: str) -> str:
    """Which of the `accepted` classes `result` belongs to. Anything else is refused."""
    for base in type(result).__mro__:
        if base.__name__ in accepted and base.__module__.startswith("bma_pp."):
            return base.__name__
    *others, last = accepted
    choices = f"{', '.join(others)} or {last}" if others else last
    raise BmaError(f"{caller} takes a result of type {choices}, not {type(result).__name__}.")
