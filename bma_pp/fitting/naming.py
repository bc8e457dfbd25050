"""Putting a model's name on its refusals."""

from collections.abc import Iterator
from contextlib import contextmanager

from bma_pp.errors import BmaError


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Start the message of any refusal in the block with the model's name, once."""
    try:
        yield
    except BmaError as error:
        prefix = f"Model {name!r}: "
        if not str(error).startswith(prefix):
            error.args = (prefix + str(error),)
        raise
