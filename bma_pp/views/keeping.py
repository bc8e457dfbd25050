"""Views that are computed once from a comparison's models, and saved with it."""

from collections.abc import Callable
from typing import Any

from bma_pp.errors import BmaError


def kept(result: Any, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The view stored under `key`. Once the models are gone, an earlier refusal is repeated."""
    view = result.kept.get(key)
    if isinstance(view, str) and not result.attached:
        raise BmaError(view)
    if not isinstance(view, dict):
        try:
            view = result.kept[key] = compute()
        except BmaError as error:
            result.kept[key] = str(error)
            raise
    return view
