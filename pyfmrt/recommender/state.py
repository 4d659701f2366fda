"""All that a recommender is made of."""

from dataclasses import dataclass, field

from pyfmrt.model import Model
from pyfmrt.recommender._catalog import Catalog
from pyfmrt.schema import FieldKind

_NONE: set[int] = set()


@dataclass(frozen=True)
class State:
    method: str
    negatives: int
    kinds: dict[str, FieldKind]  # of the fields that were declared
    model: Model
    catalog: Catalog
    seen: dict[int, set[int]] = field(default_factory=dict)  # the keys of each user's items, by the user's key
    removed: set[int] = field(default_factory=set)  # items that a late event must not bring back

    def ignores(self, item: int) -> bool:
        """The catalog has the last word, so that a change which is interrupted is either made or not."""
        return item in self.removed and item not in self.catalog

    def seen_by(self, user: int | None) -> set[int]:
        return _NONE if user is None else self.seen.get(user, _NONE)

    def note_seen(self, user: int | None, item: int) -> None:
        if user is not None:
            self.seen.setdefault(user, set()).add(item)
