"""The one spelling of a JSON document that its digest is taken of."""

import contextlib
import json
import re
from typing import Any

from pydantic_core import to_json

# From Pydantic's 1e-7, 0.00001, 2.0 and -0.0 to 1e-07, 1e-05, 2 and 0.
RESPELLINGS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(r"e-(?=\d\D)"), "e-0"),
    (re.compile(r"0\.0000(?<=[,:\[-]0\.0000)\d+"), lambda number: repr(float(number[0]))),
    (re.compile(r"\.0(?!\d)"), ""),
    (re.compile(r"-0(?![.\d])"), "0"),
]
DIGITS_ALIKE = str.maketrans("123456789[:-", "000000000,,,")
# Among numbers whose digits are all written as 0: one that is too large to be sure of, or not finite.
UNUSUAL = "," + "0" * 16, "e0", "e+", "N", "I"


def canonical(document: dict[str, Any]) -> str:
    """What `json.dumps` writes with sorted keys and no spaces, once each number has a single spelling."""
    with contextlib.suppress(ValueError):  # a lone surrogate
        if text := _respelled(document):
            return text
    return json.dumps(_spelled_once(document), sort_keys=True, separators=(",", ":"))


def _spelled_once(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled_once(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spelled_once, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return float(value) if type(value) is int and 2**53 <= abs(value) < 2**1023 else value


def _respelled(document: dict[str, Any]) -> str | None:
    """The same from Pydantic, which spells numbers five times as fast. None where the two might differ."""
    objects = 0

    def in_order(value: Any) -> Any:
        """Looks into a list only if it begins with an object. The count shows whether any was missed."""
        nonlocal objects
        if type(value) is list:
            return list(map(in_order, value))
        if type(value) is not dict:
            return value
        objects += 1
        return {
            key: in_order(item)
            if type(item) is dict or (type(item) is list and item and type(item[0]) is dict)
            else item
            for key, item in sorted(value.items())
        }

    text = to_json(in_order(document)).decode()
    if not text.isascii() or "\x7f" in text:
        return None
    # JSON holds no raw control character, so two of them can stand for the escapes that would hide a string's end.
    parts = text.replace("\\\\", "\0").replace('\\"', "\1").split('"')
    bare = '"'.join(parts[::2])
    if bare.count("{") > objects or any(map(bare.translate(DIGITS_ALIKE).__contains__, UNUSUAL)):
        return None
    for pattern, spelling in RESPELLINGS:
        bare = pattern.sub(spelling, bare)
    parts[::2] = bare.split('"')
    return '"'.join(parts).replace("\1", '\\"').replace("\0", "\\\\")
