"""What a reader must be told beside a comparison's numbers."""

from collections import defaultdict
from collections.abc import Mapping

from bma_pp.comparison.arguments import listed
from bma_pp.comparison.member import Member


def comparison_notes(members: Mapping[str, Member]) -> tuple[str, ...]:
    """Gather the fits' own caveats, and add those that only the comparison can see."""
    by_note, by_fingerprint = defaultdict(list), defaultdict(list)
    for name, member in members.items():
        by_fingerprint[member.fingerprint].append(name)
        for note in member.fit.notes:
            by_note[note].append(name)
    notes = [f"{_subject(names, len(members))}: {note}" for note, names in by_note.items()]
    notes += [
        f"{listed(names)} are the same model, so its prior probability counts {len(names)} times. "
        "If their factories were made in a loop, bind its variable with functools.partial."
        for names in by_fingerprint.values()
        if len(names) > 1
    ]
    unread = [
        name
        for name, member in members.items()
        if any(item.values is None for item in member.fit.observed.values())
    ]
    if unread and len(members) > 1:
        notes.append(
            f"{_subject(unread, len(members))}: a Potential's data cannot be checked. The "
            "probabilities hold only if it is a normalised likelihood of the same observations."
        )
    return tuple(notes)


def _subject(names: list[str], total: int) -> str:
    return "All models" if len(names) == total > 1 else listed(names)
