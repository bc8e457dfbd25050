"""Writing a file so that it is either whole or not changed at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bma_pp.errors import BmaError

type PathLike = str | os.PathLike[str]


def destination(path: PathLike) -> Path:
    """The place to write to, with its folder made, so that a bad path fails before long work."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise BmaError(f"Cannot write {target}: it is a folder. Add a file name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BmaError(f"Cannot write {target}: {error}. Choose another folder.") from error
    return target


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and move the draft to `path` if the block ends without an error."""
    # Resolved, so that a link keeps pointing at the file instead of being replaced by it.
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise BmaError(f"Cannot write {path}: {error}. Choose another place.") from error
    finally:
        draft.unlink(missing_ok=True)
