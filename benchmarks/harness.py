"""What every benchmark reports, and how it is timed."""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One measurement beside a peer's from the same run.

    `ours` and `peer` are seconds. `ratio` is how many times better ours is, which is
    ``peer / ours`` unless given, and `target` is the least ratio that is asked for.
    """

    case: str
    ours: float
    peer: float | None
    peer_name: str
    ratio: float | None = None
    target: float | None = None
    note: str = ""

    @property
    def gain(self) -> float:
        return self.peer / self.ours if self.ratio is None else self.ratio

    @property
    def short(self) -> bool:
        return self.target is not None and bool(self.gain < self.target)


def timed[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return what `function` gives, and the seconds that it took."""
    # Otherwise one call pays for collecting what the calls before it left.
    gc.collect()
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 1e6:
        return f"{value:.0e}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_lines(rows: Iterable[Row]) -> Iterable[str]:
    """Yield a Markdown table line by line, so that a long run shows its progress."""
    yield "| Case | Seconds | Peer | Peer's seconds | Ratio | Target | Note |"
    yield "| --- | ---: | --- | ---: | ---: | ---: | --- |"
    for row in rows:
        target = "" if row.target is None else _figure(row.target) + " (missed)" * row.short
        cells = [row.case, _figure(row.ours), row.peer_name, _figure(row.peer), _figure(row.gain)]
        yield f"| {' | '.join([*cells, target, row.note])} |"
