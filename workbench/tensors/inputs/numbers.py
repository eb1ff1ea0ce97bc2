"""Numbers written as text, as the Python ints and floats that they stand for.

`float` alone would turn 1e400 into infinity and drop the last digits of a long integer, and `tensors.convert` could
then no longer tell that a value had changed.
"""

from __future__ import annotations

import math
from decimal import Decimal, InvalidOperation

from ... import tensors
from ...errors import InputError

# Every integer below this size is exact in the datatype.
_EXACT_BELOW = {"BF16": 2.0**8, "FP16": 2.0**11, "FP32": 2.0**24, "FP64": 2.0**53}


def parse_line(line: str, datatype: str) -> list[int | float]:
    """The numbers between the spaces of a line. Raises `ValueError` for a word that is no number."""
    if not line.isascii() or "_" in line:  # Python would take 1_000, and split 1 000 at a no-break space
        raise ValueError(line)
    words = line.split()
    if datatype in _EXACT_BELOW:
        values: list[int | float] = list(map(float, words))
        if math.hypot(*values) < _EXACT_BELOW[datatype]:  # no less than the largest value, and quicker to find
            return values
        limit = _EXACT_BELOW[datatype]
        pairs = zip(words, values, strict=True)
        return [value if -limit < value < limit else parse(word, datatype) for word, value in pairs]
    try:
        return list(map(int, words))
    except ValueError:
        return [parse(word, datatype) for word in words]


def parse(word: str, datatype: str) -> int | float:
    """One number. It is an int if it is written as one, or if the datatype holds only integers."""
    value = float(word)
    if word.lstrip("+-").isalpha():  # nan or inf, written as such
        return value
    if math.isinf(value):
        raise InputError(f"the value {word:.60} is too large for {datatype}. Scale or clip the data.")
    if tensors.DTYPES[datatype].kind == "f" and not word.lstrip("+-").isdigit():
        return value
    try:
        exact = Decimal(word)
        if exact == exact.to_integral_value():
            return int(exact)
    except InvalidOperation:  # an exponent of 19 digits or more
        pass
    raise InputError(f"the value {word:.60} does not fit {datatype} exactly. Round the data yourself if that is meant.")
