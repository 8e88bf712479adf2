"""Receipts on disk: bounded reading, the digest, and atomic writing."""

import contextlib
import hashlib
import json
import os
import re
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from .canonical import canonical
from .files import patiently
from .schema import SCHEMA_VERSION, Receipt

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 32
MAX_CONTAINERS = 1_000_000
MAX_KEYS = 100_000
CONTAINERS = {dict, list}
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
KEY_END = re.compile(rb'"\s*:')


class ReceiptError(ValueError):
    """The file is not a receipt that this version can read."""


def read(path: str | Path) -> Receipt:
    """The receipt in a file, checked against the schema only. `verify` checks its digest and figures."""
    return parse(read_document(path))


def read_document(path: str | Path) -> dict[str, Any]:
    """The JSON object in a file, refused past MAX_BYTES or MAX_DEPTH."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise ReceiptError(f"is a folder; name a receipt in it, or all with {Path(path) / '*.json'}") from None
    except OSError as error:
        raise ReceiptError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ReceiptError(f"is over the limit of {MAX_BYTES // 2**20} MiB for a receipt")
    if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:
        raise ReceiptError(f"is over the limit of {MAX_CONTAINERS:,} lists and objects")
    # Pydantic's parser is three times as fast as Python's, but overlooks a repeated key. Every key ends in KEY_END, so
    # none was lost if the document has as many keys as that. Python's parser settles whatever is in doubt.
    if content.count(b":") <= MAX_KEYS:
        with contextlib.suppress(ValueError):
            if _keys_in(document := from_json(content)) == len(KEY_END.findall(content)):
                return document
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ReceiptError(TOO_DEEP) from None
    except ReceiptError:
        raise
    except ValueError as error:
        raise ReceiptError(f"is not valid JSON, or is cut short: {error}") from None
    _keys_in(document)
    return document


def parse(document: dict[str, Any]) -> Receipt:
    version = document.get("schema_version")
    if not isinstance(version, int):
        raise ReceiptError("is not a receipt: it has no whole-number schema_version")
    if version > SCHEMA_VERSION:
        raise ReceiptError(f"has format version {version}; this gpu-receipts reads up to {SCHEMA_VERSION}. Upgrade it")
    try:
        return Receipt.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False, include_context=False)[0]
        more = f" (and {error.error_count() - 1} more)" if error.error_count() > 1 else ""
        where = ".".join(map(str, first["loc"]))[:200] or "the top level"
        raise ReceiptError(f"does not fit the schema at {where}: {first['msg']}{more}") from None


def digest(document: dict[str, Any]) -> str:
    """SHA-256 of the stored content, whatever its layout, key order or spelling of numbers (2.0 is 2)."""
    text = canonical({key: value for key, value in document.items() if key != "digest"})
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def write(receipt: Receipt, path: Path) -> None:
    """Seal the receipt with its digest and put it at `path` in one step, so that no reader sees half of it."""
    document = receipt.model_dump(mode="json")
    document["digest"] = receipt.digest = digest(document)
    text = json.dumps(document, indent=1, allow_nan=False)
    # One line for each list of numbers. JSON strings hold no raw line break, so this cannot match inside one.
    text = re.sub(r"\[\n[-+.,\de\s]+\]", lambda numbers: "".join(numbers[0].split()), text)
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key would let a person read one value while the digest covers another."""
    if len(pairs) > MAX_KEYS:
        raise ReceiptError(f"has an object that is over the limit of {MAX_KEYS:,} keys")
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return mapping


def _keys_in(document: Any) -> int:
    """How many there are at any depth. Refuses what is no object, or is nested too deeply."""
    if not isinstance(document, dict):
        raise ReceiptError("is not a receipt: expected a JSON object")
    keys, objects, lists = 0, [document], list[list[Any]]()
    for _ in range(MAX_DEPTH):
        keys += sum(map(len, objects))
        children = chain.from_iterable([*map(dict.values, objects), *lists])
        level = [child for child in children if type(child) in CONTAINERS]
        objects = [child for child in level if type(child) is dict]
        lists = [child for child in level if type(child) is list]
    if objects or lists:
        raise ReceiptError(TOO_DEEP)
    return keys
