"""The entries of a `Support`'s `a_scales` and `b_scales`: names of scalings, and "format:pattern"."""

import functools
from fnmatch import fnmatchcase

from gemmcore.formats._format import Format, declared
from gemmcore.formats._registry import BUILT_IN, FIRST_SCALINGS


@functools.lru_cache(1024)
def listed(entries: tuple[str, ...], own: Format) -> tuple[str, ...]:
    """The format's scalings that these entries stand for."""
    return tuple(each for each in own.scalings if each and any(_means(e, own, each) for e in entries))


def check_entry(entry: str) -> None:
    """Raise `ValueError` if it stands for nothing."""
    if not any(listed((entry,), own) for own in declared.values()):
        raise ValueError(f"no format has the scaling {entry!r:.60}; write one as 'int4:group128_*' or 'row'")


def _means(entry: str, own: Format, scaling: str) -> bool:
    name, colon, pattern = entry.partition(":")
    if colon:
        return name in (own.name, *own.short_names) and fnmatchcase(scaling, pattern)
    # A bare name keeps the meaning that it had when a released plugin wrote it.
    return entry == scaling and (own.name not in BUILT_IN or scaling in FIRST_SCALINGS.get(own.name, ()))
