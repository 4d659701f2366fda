"""A feed belongs to one learner, whose id stands in its state folder and in the header of each version."""

import os
from typing import Any

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime.feed import listing
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import SOLE
from pyfmrt.util import files


def learner_id(state: str) -> str:
    """Made when it is first asked for."""
    path = os.path.join(state, "learner-id")
    if not os.path.exists(path):
        with files.replacing(path) as file:
            file.write(os.urandom(16).hex().encode())
    with files.reporting(path, ModelFileError), open(path, "rb") as file:
        return file.read(32).decode("ascii", "replace")


def _resembles(stored: dict[str, Any], ours: ModelParts) -> bool:
    """For a feed of the first release, whose versions name no learner."""
    models = stored.get("models", {SOLE: stored})
    theirs: Any = [*models.values(), {}][0]
    theirs = theirs.get("model", theirs)
    names = {field["name"] for field in theirs["fields"]} - {None}
    related = not names or not names.isdisjoint(ours.schema.numbers)
    return related and theirs["settings"]["rules"]["link"] == ours.settings.rules.link


def check_owner(folder: str, entries: list[listing.FeedFile], learner: str, ours: ModelParts) -> dict[str, Any]:
    """By the newest version that can be read, whose facts it returns."""
    for entry in reversed(entries):
        try:
            with listing.header_of(entry) as stored:
                facts = dict(stored.get("feed", {}))
                owned = facts["learner"] == learner if facts else _resembles(stored, ours)
        except ModelFileError:
            continue
        if not owned:
            raise ModelFileError(
                f"{files.printable(folder)}: another learner has published to this feed, and its replicas would get "
                "this model: use another folder, or empty this one to hand it over"
            )
        return facts
    return {}
