"""Where the parts of a search run: on this machine's threads, or on the user's executor."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from bma_pp.errors import BmaError
from bma_pp.execution.progress import Bar

_here = threading.local()


def checkpoint() -> None:
    """Leave a part that runs on a thread, if its search has been interrupted."""
    halt = getattr(_here, "halt", None)
    if halt is not None and halt.is_set():
        raise CancelledError


@dataclass(frozen=True)
class Runner:
    """Runs independent parts, and returns their results in order wherever they ran."""

    threads: int = 1
    executor: Any = None
    bar: Bar | None = None

    def __call__[T](
        self, function: Callable[..., T], parts: Sequence[tuple[Any, ...]], share: float = 0.0
    ) -> list[T]:
        """Call ``function(*part)`` for each part. Together they are ``share`` percent of a job."""
        step = share / max(len(parts), 1)
        if self.executor is not None:
            return self._elsewhere(function, parts, step)
        halt = threading.Event()

        def run(part: tuple[Any, ...]) -> T:
            result = function(*part)
            self.advance(step)
            return result

        if min(self.threads, len(parts)) <= 1:
            return [run(part) for part in parts]
        pool = ThreadPoolExecutor(self.threads, initializer=setattr, initargs=(_here, "halt", halt))
        try:
            return list(pool.map(run, parts))
        finally:
            halt.set()
            pool.shutdown(cancel_futures=True)

    def advance(self, percent: float) -> None:
        """Count finished work."""
        if self.bar is not None:
            self.bar.advance(percent)

    def stage(self, words: str) -> None:
        """Say what is being done now."""
        if self.bar is not None:
            self.bar.stage(words)

    def _elsewhere[T](
        self, function: Callable[..., T], parts: Sequence[tuple[Any, ...]], step: float
    ) -> list[T]:
        from bma_pp.execution.tasks import TaskError, run_tasks

        try:
            results = run_tasks(
                function,
                dict(enumerate(parts)),
                executor=self.executor,
                finished=lambda key, result: self.advance(step),
            )
        except TaskError as error:
            raise BmaError(error.reason) from error
        return list(results.values())
