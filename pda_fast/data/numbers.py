"""Parses numbers as spreadsheets write them: with a decimal point or comma, and thousands separators."""

import re
from collections.abc import Iterable
from decimal import Decimal

# The lowercased missing-value markers of pandas, R, MATLAB, Excel, SAS, Weka and databases.
MISSING_MARKERS = frozenset(
    {"", "nan", "-nan", "na", "<na>", "n/a", "#n/a", "null", "\\n", "?", ".", "<undefined>", "<missing>"}
)
_SYMBOLS = str.maketrans({"−": "-", **dict.fromkeys(" \xa0\u202f'\u2019", " ")})
VECTOR_SYMBOLS = "[](),"
_VECTOR_SYMBOLS_TO_SPACES = str.maketrans(dict.fromkeys(VECTOR_SYMBOLS, " "))
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
# 1,000 is not 1, and codes such as 2E3 are not numbers: an exponent has a sign and two digits.
_INTEGER_CANDIDATE = re.compile(r"[+-]?(\d{1,99}(\.0+|,00?)?|\d([.,]\d{1,99})?[eE]\+\d\d)", re.ASCII)


def _compile_number_pattern(decimal_mark: str, separator: str) -> re.Pattern[str]:
    integer = rf"(?:[1-9]\d{{0,2}}(?:[{separator} ]\d{{3}})+|\d+)"
    mantissa = rf"(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    return re.compile(rf"[+-]?{mantissa}(?:[eE][+-]?\d+)?", re.ASCII)


_NUMBER_PATTERNS = {
    mark: _compile_number_pattern(mark, other) for mark, other in _THOUSANDS_SEPARATORS.items()
}


def parse_number(text: str, decimal_mark: str) -> float | None:
    """Returns the value of `text` with `decimal_mark`, "." or ",", or None if it is not such a number."""
    text = text.translate(_SYMBOLS)
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return None
    digits = text.replace(" ", "").replace(_THOUSANDS_SEPARATORS[decimal_mark], "")
    return float(digits.replace(decimal_mark, "."))


def parse_any_number(text: str) -> float | None:
    """Tries both decimal marks. Use it to classify a cell, not to read it: 1,234 is ambiguous."""
    parsed_value = parse_number(text, ".")
    return parse_number(text, ",") if parsed_value is None else parsed_value


def is_number(text: str) -> bool:
    """Whether `text` is a number with either decimal mark."""
    return parse_any_number(text) is not None


def is_missing(text: str) -> bool:
    """Whether the cell `text` of a feature column denotes a missing value."""
    return text.casefold() in MISSING_MARKERS


def get_vector_length(text: str) -> int:
    """Returns the element count of a vector such as `[1, 2]`, `[1 2]` or `1 2 3`, and 0 for other text."""
    elements = text.translate(_VECTOR_SYMBOLS_TO_SPACES).split()
    if len(elements) < (2 if text.startswith("[") else 3) or is_number(text) or "..." in elements:
        return 0
    return len(elements) if all(parse_number(element, ".") is not None for element in elements[:8]) else 0


def get_number_key(name: str) -> str:
    """Returns "7" for 7, 007, +7, 7.0 and 7e+00. Any `name` that is not an integer is its own key."""
    if _INTEGER_CANDIDATE.fullmatch(name) and (value := Decimal(name.replace(",", "."))) == int(value):
        return str(int(value))
    return name


def strip_zero_decimals(label: str) -> str:
    """Returns "3" for pandas' 3.0 and numpy's 3.000000e+00. Any other `label`, even 007, is unchanged."""
    return label if label.lstrip("+-").isdecimal() else get_number_key(label)


def detect_decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Returns the decimal mark of the first unambiguous number in `cells`, or "." if no number has one.

    Raises `ValueError` if there are only ambiguous numbers such as 1,234. `delimiter` is that of the file.
    """
    ambiguous_cell = None
    for cell in cells:
        if "." not in cell and "," not in cell:
            continue
        decimal_point_value = parse_number(cell, ".")
        decimal_comma_value = parse_number(cell, ",")
        if (decimal_point_value is None) != (decimal_comma_value is None):
            return "," if decimal_point_value is None else "."
        # Only locales that delimit with semicolons use the point as a thousands separator.
        if decimal_point_value != decimal_comma_value and ("," in cell or delimiter == ";"):
            ambiguous_cell = ambiguous_cell or cell
    if ambiguous_cell:
        raise ValueError(
            f"{ambiguous_cell!r} could have decimals or thousands, and no other number resolves the "
            "ambiguity; save the numbers without a thousands separator, and with other than three decimals."
        )
    return "."
