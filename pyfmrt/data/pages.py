"""How large a Parquet column's largest row is. The footer has only totals, and pyarrow does not show the pages."""

import contextlib
from typing import Any, BinaryIO

from pyfmrt import limits
from pyfmrt.data._pages import longest_text, row_lengths

VALUE_BYTES = 8
_DATA, _DICTIONARY, _DATA_V2 = 5, 7, 8  # the members of a page's header, of which it has one


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            break
    return number


def _header(file: BinaryIO, depth: int = 3) -> dict[int, Any]:
    """A struct in Thrift's compact form, by its members' numbers. No size or count in it is negative."""
    members: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        number, kind = number + (byte >> 4), byte & 15
        if kind in (1, 2):
            members[number] = kind == 1
        elif kind in (4, 5, 6):
            members[number] = _varint(file) >> 1
        elif kind == 8:
            file.seek(_varint(file), 1)
        elif kind == 12 and depth:
            members[number] = _header(file, depth - 1)
        else:
            raise ValueError("not a page's header")
    return members


def _unpacked(file: BinaryIO, header: dict[int, Any], compression: str) -> bytes:
    import pyarrow

    page, codec = file.read(header[3]), "lz4_raw" if compression == "LZ4" else compression
    return page if compression == "UNCOMPRESSED" else pyarrow.decompress(page, header[2], codec, asbytes=True)


def largest_row(file: BinaryIO, chunk: Any, column: Any, expands_dictionary: bool) -> int:
    """In bytes. The rows of one page share its size evenly. What cannot be made out is left for pyarrow to judge."""
    import pyarrow

    at = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    end, width = at + chunk.total_compressed_size, column.max_repetition_level.bit_length()
    value_bytes, largest, length, carried = VALUE_BYTES, 0, 0, 0
    with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError, OSError, pyarrow.ArrowException):
        while at < end and largest <= limits.MAX_BATCH_BYTES:
            file.seek(at)
            header = _header(file)
            at, size = file.tell() + header[3], header[2]
            if max(size, header[3]) > limits.MAX_BATCH_BYTES:
                return int(max(size, header[3]))
            if _DICTIONARY in header:
                if expands_dictionary:
                    value_bytes += longest_text(_unpacked(file, header, chunk.compression))
                if value_bytes > limits.MAX_LINE_BYTES:  # a few bytes can repeat it for every row
                    return limits.MAX_BATCH_BYTES + 1
                continue
            rows, longest = (header.get(_DATA) or header[_DATA_V2])[1], 1
            if width:
                if _DATA in header:
                    levels = _unpacked(file, header, chunk.compression)[4:]
                else:
                    levels = file.read(min(header[_DATA_V2][6], size))
                rows, longest, length = row_lengths(levels, width, rows, length)
            carried = size // rows if rows else carried + size  # a row may go on for many pages
            largest = max(largest, longest * value_bytes + carried)
    return largest
