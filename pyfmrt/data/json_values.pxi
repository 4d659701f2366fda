# Finds the values in a line of JSON, which ends in a zero byte.

cdef int MAX_NESTING = limits.MAX_NESTING

cdef enum Form:
    TEXT
    WHOLE
    FRACTION
    BOOLEAN
    NOTHING
    OTHER  # an array, an object, text with escapes or a very long integer

cdef struct Value:
    Form form
    const char* start
    const char* end  # NULL if no value stands there
    int64_t whole


cdef inline const char* _after_spaces(const char* at) noexcept:
    while at[0] == c' ' or at[0] == c'\t':
        at += 1
    return at


cdef inline const char* _after_digits(const char* at) noexcept:
    """NULL if there are none."""
    cdef const char* start = at
    while is_digit(at[0]):
        at += 1
    return at if at > start else NULL


cdef inline const char* _after_text(const char* at, Form* form) noexcept:
    """From the opening quote. A line ends in a zero byte, which stops this as any control character does."""
    while True:
        at += 1
        if at[0] == c'"':
            return at + 1
        if at[0] == c'\\':
            at, form[0] = at + 1, OTHER
        if <unsigned char>at[0] < c' ':
            return NULL


cdef const char* _after_nested(const char* at, int depth) noexcept:
    """It is checked even if no field takes it: a line that was cut short in it may have run into the next."""
    cdef bint is_object = at[0] == c'{'
    cdef char closing = c'}' if is_object else c']'
    if depth >= MAX_NESTING:
        return NULL
    at = _after_spaces(at + 1)
    if at[0] == closing:
        return at + 1
    while True:
        if is_object:
            if at[0] != c'"':
                return NULL
            at = _after_value(at, depth + 1)
            if at == NULL or at[0] != c':':
                return NULL
            at += 1
        at = _after_value(at, depth + 1)
        if at == NULL or at[0] != c',':
            break
        at = _after_spaces(at + 1)
    if at == NULL or at[0] != closing:
        return NULL
    return at + 1


cdef inline Value _number_at(const char* at) noexcept:
    cdef const char* digits = at + (at[0] == c'-')
    cdef Value value = Value(form=WHOLE, start=at, end=_after_digits(digits), whole=0)
    if value.end == NULL or digits[0] == c'0' and value.end > digits + 1:
        value.end = NULL
        return value
    if value.end[0] == c'.':
        value.form, value.end = FRACTION, _after_digits(value.end + 1)
    if value.end != NULL and value.end[0] | 32 == c'e':
        value.form, value.end = FRACTION, _after_digits(value.end + 1 + (value.end[1] == c'-' or value.end[1] == c'+'))
    if value.form == WHOLE and value.end - digits > 18:
        value.form = OTHER
    while value.form == WHOLE and digits < value.end:
        value.whole = value.whole * 10 + (c'0' - digits[0] if at[0] == c'-' else digits[0] - c'0')
        digits += 1
    return value


cdef inline Value _value_at(const char* at, int depth) noexcept:
    cdef Value value = Value(form=TEXT, start=at, end=NULL, whole=0)
    if at[0] == c'"':
        value.end = _after_text(at, &value.form)
    elif at[0] <= c'9':
        return _number_at(at)
    elif at[0] == c'[' or at[0] == c'{':
        value.form, value.end = OTHER, _after_nested(at, depth)
    elif strncmp(at, "true", 4) == 0 or strncmp(at, "false", 5) == 0:
        value.form, value.whole, value.end = BOOLEAN, at[0] == c't', at + 4 + (at[0] == c'f')
    elif strncmp(at, "null", 4) == 0:
        value.form, value.end = NOTHING, at + 4
    return value


cdef inline const char* _after_value(const char* at, int depth) noexcept:
    at = _value_at(_after_spaces(at), depth).end
    return at if at == NULL else _after_spaces(at)
