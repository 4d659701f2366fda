from typing import final

from pyfmrt.data._records import RecordParser

@final
class JsonParser(RecordParser): ...
