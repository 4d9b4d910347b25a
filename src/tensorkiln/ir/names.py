"""Names that are given out once each."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._separator = separator
        # For each name that is taken, the last suffix that was tried on it.
        self._suffixes = dict.fromkeys(taken, 0)

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}{self._separator}{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name

    def give_back(self, name: str) -> None:
        self._suffixes.pop(name, None)
        stem, _, suffix = name.rpartition(self._separator)
        if stem in self._suffixes and suffix.isdecimal():
            self._suffixes[stem] = min(self._suffixes[stem], max(int(suffix) - 1, 0))
