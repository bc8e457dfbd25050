"""Names for the array types that cross layers."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]

type Draws = dict[str, Array]
"""Values by variable name, on the scale that the user wrote, with draws on the first axis."""
