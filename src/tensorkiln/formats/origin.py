"""Which files a graph came from, so that the cache can name it by their contents."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.cache import keys
from tensorkiln.cache.store import Store
from tensorkiln.formats.sources import external_locations


@dataclass(frozen=True)
class Origin:
    """`content` holds the digests of the files, then how they were read."""

    path: Path
    content: tuple[Any, ...]
    stamps: dict[Path, tuple[int, ...]]

    @classmethod
    def of(cls, path: Path, store: Store) -> Origin | None:
        """None if the files cannot be read twice, as with a pipe, or at all."""
        if not path.is_file():
            return None
        try:
            stamps = {path.absolute(): keys.stamp(path)}
            digest, locations = keys.remembered(store, path, _digest_and_locations)
            digests = [digest]
            for location in locations:
                weights = path.parent / location
                stamps[weights.absolute()] = keys.stamp(weights)
                digests.append(
                    weights.is_file() and keys.remembered(store, weights, keys.file_digest)
                )
        except OSError:
            return None
        return cls(path.absolute(), tuple(digests), stamps)

    def read_with(self, **options: Any) -> Origin:
        """Options that are not set leave no trace, so equal requests get equal keys."""
        given = [(name, item) for name, item in options.items() if item is not None]
        return Origin(self.path, (*self.content, *given), self.stamps)

    def is_current(self) -> bool:
        return all(keys.stamp(path) == stamp for path, stamp in self.stamps.items())


def _digest_and_locations(path: Path) -> list[Any]:
    return [keys.file_digest(path), external_locations(path)]
