from collections.abc import Callable
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pyfmrt.rows._batch import Batch
from pyfmrt.rows._codec import Codec

@final
class Use:
    def __init__(
        self,
        name: str,
        field: int = -1,
        *,
        is_label: bool = False,
        is_weight: bool = False,
        is_group: bool = False,
        is_unknown: bool = False,
        is_record: bool = False,
    ) -> None: ...

@disjoint_base
class RecordParser:
    def __init__(
        self, codec: Codec, use_of: Callable[[str], Use], need: int, has_label: bool, has_weight: bool
    ) -> None: ...
    def parse(
        self,
        records: list[Any],
        constants: dict[str, str],
        skips: bool,
        groups: list[Any] | None,
        kept: list[Any] | None,
    ) -> tuple[Batch, NDArray[np.float64] | None, NDArray[np.float64] | None, list[tuple[int, int, str]]]: ...
