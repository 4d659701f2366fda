from typing import final

from pyfmrt.data._text import Parser

@final
class NumberedParser(Parser):
    @property
    def has_weights(self) -> bool: ...
    def __init__(self, has_fields: bool, weighted: bool) -> None: ...

def may_have_field_above(lines: bytes, highest: int) -> bool: ...
