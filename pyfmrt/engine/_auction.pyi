from typing import final

from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Schema

@final
class Candidates:
    batch: Batch
    schema: Schema
    def __new__(cls, batch: Batch, schema: Schema) -> Candidates: ...
