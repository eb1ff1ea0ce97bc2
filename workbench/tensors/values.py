"""Converting a user's values to a datatype without changing any."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, RaggedError
from .datatypes import DTYPES
from .tables import as_pandas

Buffer = bytes | bytearray | memoryview
Column = np.ndarray | list[np.ndarray]  # rows of one shape, or of several

_EXACT_UP_TO = {"BF16": 2.0**8, "FP16": 2.0**11, "FP32": 2.0**24}  # each holds every integer up to here


def as_array(value: Any, datatype: str = "FP64") -> np.ndarray:
    """An array with exactly the values of a list, a pandas object, a torch tensor or a scalar, meant for `datatype`."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise _masked(value)
        if value.dtype == object and value.size and isinstance(value.flat[0], np.ndarray | list | tuple):
            return as_array(value.tolist(), datatype)  # a column of rows
        return np.asarray(value)
    if hasattr(value, "detach"):
        refuse_sparse(value)
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    value = as_pandas(value)
    if hasattr(value, "iloc"):
        # Columns of several types, and integers with gaps, would otherwise meet in float64 and lose digits.
        kinds = set(value.dtypes) if value.ndim == 2 else {value.dtype}
        plain = len(kinds) == 1 and isinstance(kinds.pop(), np.dtype)
        return as_array(value.to_numpy(None if plain else object), datatype)
    if isinstance(value, list | tuple) and value and hasattr(value[0], "iloc"):
        _refuse_shuffled_labels(value)
    text = datatype == "BYTES"
    if text and isinstance(value, bytearray | memoryview):
        value = bytes(value)
    elif text and isinstance(value, list) and value and isinstance(value[0], bytearray | memoryview):
        return objects(value)  # numpy would take each for a row of numbers
    try:
        array = np.array(value, dtype=object) if text else np.asarray(value)
    except (ValueError, TypeError, RuntimeError, np.ma.MaskError) as error:
        raise _ragged(value) or InputError(f"cannot be read as an array: {error}") from None
    if isinstance(value, list | tuple) and _loses_values(value, array, datatype):
        return np.array(value, dtype=object)
    return np.array(value, dtype=object) if array.dtype.kind in "SU" else array  # numpy's own text drops NULs


def refuse_sparse(value: object) -> None:
    if "sparse" in str(getattr(value, "layout", "")):
        raise InputError("Triton takes no sparse tensors. Pass data.to_dense().")


def _refuse_shuffled_labels(rows: Sequence[Any]) -> None:
    """Series are read by place, which is wrong if they have the same labels in another order."""
    labels = rows[0].index
    for place, row in enumerate(rows):
        if hasattr(row, "iloc") and not labels.equals(row.index) and set(labels) == set(row.index):
            error = InputError("its labels are in another order than the rows' before it. Pass pd.DataFrame(rows).")
            error.row = place
            raise error


def _levels(nested: Sequence[object], count: int) -> Iterator[Sequence[Any]]:
    """A nested list, then the items of all its lists, and so on."""
    for level in range(count):
        if level:
            nested = [item for part in nested if isinstance(part, list | tuple) for item in part]
        yield nested


def _loses_values(nested: Sequence[object], array: np.ndarray, datatype: str) -> bool:
    """Whether `array` holds large integers of the list as floats, which may be rounded. Refuses masked values."""
    # A lone masked value has become NaN. So the numbers themselves need a look only if one is large or NaN.
    doubtful = array.dtype.kind == "f" and not np.abs(array).max(initial=0) < _EXACT_UP_TO.get(datatype, 2.0**53)
    integers = False
    for parts in _levels(nested, array.ndim if doubtful else array.ndim - 1):
        types = set(map(type, parts))
        if types <= {list, tuple, float}:
            continue
        if any(issubclass(kind, np.ma.MaskedArray) for kind in types) and any(map(np.ma.is_masked, parts)):
            raise _masked(np.ma.array(array, mask=_mask(nested)))
        integers = integers or (doubtful and any(map(_is_integer, parts)))
    return integers


def _is_integer(part: object) -> bool:
    return isinstance(part, int) or "int" in str(getattr(part, "dtype", ""))


def _mask(nested: Any) -> Any:
    return list(map(_mask, nested)) if isinstance(nested, list | tuple) else np.ma.getmaskarray(nested)


def _masked(array: np.ndarray) -> InputError:
    return refusal(np.ma.getdata(array), np.ma.getmaskarray(array), "is masked. Fill it with .filled(value)")


def _ragged(value: object, path: str = "") -> InputError | None:
    """Name the first row of a nested list whose shape is not that of its neighbours."""
    shapes = []
    for index, row in enumerate(value if isinstance(value, list | tuple) else ()):
        try:
            shapes.append(np.shape(row))
        except ValueError:
            return _ragged(row, f"{path}{index}, ")
        except (TypeError, RuntimeError):
            return None
        if shapes[-1] != shapes[0]:
            return RaggedError(
                f"the rows are ragged: row {path}{index} has shape {shapes[-1]} where row {path}0 has {shapes[0]}. "
                "Make them equal, or use map(), which takes rows of different lengths."
            )
    return None


def refusal(array: np.ndarray, bad: Any, reason: str) -> InputError:
    """An error about the first value that `bad` marks. Its `row` is that value's place on axis 0."""
    flat = int(np.argmax(bad))
    value = array.flat[flat]
    error = InputError(f"the value {value.item() if isinstance(value, np.generic) else value!r:.60} {reason}.")
    if array.ndim:
        error.row = flat // (array.size // len(array))
    return error


def convert(value: object, datatype: str) -> np.ndarray:
    """`value` in a datatype. Floats may round to narrower floats; any other change of a value is an error."""
    dtype = DTYPES[datatype]
    array = as_array(value, datatype)
    if datatype == "BYTES":
        return objects(utf8(array)).reshape(array.shape)
    if array.dtype == dtype and datatype != "BF16":
        return array
    if array.dtype.kind == "O":
        array = _unbox(array, datatype)
    elif array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    elif array.dtype.kind in "SU" and array.size:
        raise refusal(array, True, _not_a_number(array.flat[0], datatype))
    elif array.dtype.kind not in "biuf":
        raise InputError(f"expected numbers for {datatype}, got {array.dtype} values. Convert them first.")
    with np.errstate(all="ignore"):
        result = _narrow(array, datatype)
        if array.dtype.kind == "f" and dtype.kind == "f":
            bad = np.isinf(result)
            if bad.any():
                bad &= np.isfinite(array)
            reason = f"is too large for {datatype}. Scale or clip the data"
        else:
            bad = _changed(array, result)
            reason = _inexact(datatype)
    if bad.any():
        raise refusal(array, bad, reason)
    return result


def _inexact(datatype: str) -> str:
    return f"does not fit {datatype} exactly. Round, clip or cast the data yourself if that is meant"


def _is_missing(item: object) -> bool:
    return item is None or type(item).__name__ in ("NAType", "NaTType") or (isinstance(item, float) and item != item)


def _not_a_number(item: object, datatype: str) -> str:
    if _is_missing(item):
        fix = "Fill or drop it"
    elif isinstance(item, str | bytes | os.PathLike):
        fix = "If it names a file, pass wb.read_inputs(path, model). Other text must be parsed or tokenized first"
    else:
        fix = "Convert it to numbers first"
    return f"is not a number, as {datatype} needs. {fix}"


def _how_to_make_text(item: object) -> str:
    if _is_missing(item):
        return "Fill or drop it"
    if isinstance(item, os.PathLike):
        return "To send the file, pass wb.read_inputs(path, model), or path.read_bytes()"
    if isinstance(item, str):
        return 'It holds a lone surrogate: mend it, or pass text.encode(errors="replace")'
    if isinstance(item, int | float | np.number):
        return "To send it as text, convert it with str()"
    return "Pass what the model reads: text, or the bytes of a file"


def _changed(source: np.ndarray, result: np.ndarray) -> np.ndarray:
    bad = (result != source) | (result.astype(source.dtype) != source)
    if source.dtype.kind != result.dtype.kind:
        for real, whole in ((source, result), (result, source)):
            if real.dtype.kind == "f" and whole.dtype.kind in "iu":  # some processors saturate at the top
                bad = bad | (real >= np.float64(np.iinfo(whole.dtype).max + 1))
    return np.asarray(bad)


def _unbox(array: np.ndarray, datatype: str) -> np.ndarray:
    """Python numbers as a numeric array, checked one by one."""
    rounds = DTYPES[datatype].kind == "f"
    result = np.empty(array.size, np.float64 if rounds else DTYPES[datatype])
    for index, item in enumerate(array.flat):
        item = item.item() if isinstance(item, np.generic) else item
        if not isinstance(item, int | float):
            reason = _not_a_number(item, datatype)
        else:
            try:
                result[index] = item
                if rounds and isinstance(item, float):
                    continue
                with np.errstate(over="ignore"):
                    if (_narrow(result[index], datatype) if rounds else result[index]).item() == item:
                        continue
            except (OverflowError, ValueError):
                pass
            reason = _inexact(datatype)
        raise _ragged(array.tolist()) or refusal(array, np.arange(array.size) == index, reason)
    return result.reshape(array.shape)


def _narrow(array: Any, datatype: str) -> np.ndarray:
    if datatype != "BF16":
        return array.astype(DTYPES[datatype])
    # Eight significant bits, ties to even, in one step: going through float32 would round twice.
    wide = array.astype(np.float64)
    exponent = np.maximum(np.frexp(wide)[1], -125) - 8
    return np.asarray(np.ldexp(np.rint(np.ldexp(wide, -exponent)), exponent)).astype(np.float32)


def utf8(array: np.ndarray) -> list[bytes]:
    """The bytes of each element, in a flat list."""
    items = array.ravel().tolist()
    if items and type(items[0]) is bytes and set(map(type, items)) == {bytes}:
        return items
    try:
        return list(map(str.encode, items))
    except (TypeError, UnicodeEncodeError):
        pass
    for index, item in enumerate(items):
        try:
            items[index] = bytes(item) if isinstance(item, Buffer) else str.encode(item)
        except (TypeError, UnicodeEncodeError):
            reason = f"is not valid text or bytes, as BYTES needs. {_how_to_make_text(item)}"
            raise _ragged(array.tolist()) or refusal(array, np.arange(array.size) == index, reason) from None
    return items


def objects(items: Sequence[object]) -> np.ndarray:
    """A flat object array of these items, whatever they are."""
    return np.fromiter(items, object, len(items))


def stacked(rows: Column) -> Column:
    """One array if the rows agree in shape, and else a list of them."""
    return np.stack(rows) if isinstance(rows, list) and len({row.shape for row in rows}) == 1 else rows
