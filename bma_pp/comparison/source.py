"""Where a model's graph comes from, so that it need be neither kept nor sent to a worker."""

from dataclasses import dataclass, replace
from typing import Any

from bma_pp.errors import BmaError
from bma_pp.fitting.candidate import Candidate
from bma_pp.fitting.prepared import Prepared, prepare
from bma_pp.graph.fingerprint import fingerprint


class ChangedError(BmaError):
    """A factory built another model than it did before."""


@dataclass(frozen=True, eq=False)
class Source:
    """A candidate with its data. Calling it gives the model that `fingerprint` describes."""

    name: str
    candidate: Candidate
    data: Any
    method: str
    fingerprint: str
    kept: Prepared | None = None

    @classmethod
    def of(cls, prepared: Prepared, name: str, method: str, *, keep: bool) -> "Source":
        """Remember how `prepared` was made, and keep it too if memory allows."""
        kept = prepared if keep or prepared.built is prepared.candidate.model else None
        return cls(name, prepared.candidate, prepared.data, method, _digest(prepared), kept)

    def __call__(self) -> Prepared:
        if self.kept is not None:
            return self.kept
        prepared = prepare(self.candidate, self.data, self.name, self.method)
        if _digest(prepared) != self.fingerprint:
            raise ChangedError(
                f"Model {self.name!r}: its factory now builds another model than it did at first. "
                "A factory must depend on its data alone: seed any random numbers in it, and do "
                "not change the variables that it reads."
            )
        return prepared

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.name, self.candidate, self.data, self.method, self.fingerprint)


def _digest(prepared: Prepared) -> str:
    values = [(item.values, item.coords) for item in prepared.observed.values()]
    declared = replace(prepared.candidate, model=None, tags=None, transform=None)
    return fingerprint(prepared.spec, values, prepared.transforms, repr(declared))
