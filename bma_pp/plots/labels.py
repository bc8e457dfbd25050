"""Fitting users' names into the room that a plot has for them."""

import textwrap
from collections import Counter
from collections.abc import Iterable
from os.path import commonprefix


def shorten(names: Iterable[object], width: int = 34, lines: int = 2) -> list[str]:
    """Each name on at most `lines` lines of `width` characters, still told apart."""
    texts = [_printable(name) or '""' for name in names]
    labels = [_fit(text, width, lines) for text in texts]
    for label, count in Counter(labels).items():
        if count > 1:
            twins = [at for at, other in enumerate(labels) if other == label]
            # The cut removed the part in which they differ, so start again just before it.
            shared = commonprefix([texts[at] for at in twins])  # noqa: RUF071 (not paths)
            start = max(shared.rfind(" ") + 1, len(shared) - 8)
            for at in twins:
                labels[at] = _fit("…" * (start > 0) + texts[at][start:], width, lines)
    repeats = Counter(labels)
    return [
        f"{label} [{at}]" if repeats[label] > 1 else label for at, label in enumerate(labels, 1)
    ]


def _fit(text: str, width: int, lines: int) -> str:
    wrapped = textwrap.wrap(text, width)
    if len(wrapped) <= lines:
        return "\n".join(wrapped)
    if lines > 1:
        return "\n".join([*wrapped[: lines - 1], "…" + text[1 - width :]])
    return text[: width // 2] + "…" + text[1 - width // 2 :]


def _printable(name: object) -> str:
    return "".join(filter(str.isprintable, " ".join(str(name).split())))
