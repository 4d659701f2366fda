"""All that a recommender is made of."""

from dataclasses import dataclass, field

from pyfmrt.model import Model
from pyfmrt.recommender._catalog import Catalog
from pyfmrt.schema import Kind


@dataclass(frozen=True)
class State:
    method: str
    negatives: int
    kinds: dict[str, Kind]  # of the fields that were declared
    model: Model
    catalog: Catalog
    seen: dict[int, set[int]] = field(default_factory=dict)  # the keys of each user's items, by the user's key
    removed: set[int] = field(default_factory=set)  # items that a late event must not bring back
