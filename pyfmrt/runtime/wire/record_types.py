"""The kinds of record in the journal and in event files."""

import enum


class RecordType(enum.IntEnum):
    """The first item of a record. These numbers are stored."""

    LEARN = 0
    IMPRESSION = 1
    CLICK = 2
    CLOSE_WINDOW = 3
    EXPIRE = 4
    EVENTS = 5
    EVENTS_GONE = 6
    POSITION = 7
    OPTIONS = 8
    ADD_FIELD = 9
    REMOVE_FIELD = 10
    FORGET = 11
    REPLACE_MODEL = 12
    PAUSE = 13
    RESUME = 14
    LEARN_VALUES = 15  # LEARN, with the names of the row before it in the block
    BEGIN_SWITCH = 16
    CUT_OVER = 17
    FINISH_SWITCH = 18
    ABANDON_SWITCH = 19
    # The next five are for private models.
    ADD_TO_BATCH = 20
    STEP = 21
    SKIP_CALL = 22
    REFUSED_CALLS = 23
    RESTART = 24
    # Version 2 added these, and no longer writes CLOSE_WINDOW, EVENTS, OPTIONS, FORGET or ADD_TO_BATCH.
    OUTCOME = 25
    LABEL = 26
    DELIVERY = 27
    CLOSE = 28
    LOSS = 29
    PRESENT = 30
    CORRECT = 31
    CONFIGURE = 32
    ERASE = 33
    ORIGIN = 34
    METADATA = 35
    LOG_SIZES = 36
    RECONFIGURE = 37


EVENT_TYPES = frozenset({RecordType.IMPRESSION, RecordType.CLICK, RecordType.OUTCOME, RecordType.LABEL})
