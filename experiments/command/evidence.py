"""What stands in a receipt for the user's files and texts: hashes, and numbers in place of words."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import regex

from ...receipts.evidence import MAX_WORDS
from ...receipts.schema import Data
from ..config.errors import InputError
from .lines import ProtocolError

MAX_FILES = 100_000
# Scripts that put no spaces between words are compared character by character.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+(?:'[^\W{UNSPACED}]+)*")


class Vocabulary:
    """Numbers words in the order that they are first seen, across all arms of a run."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def transcript(self, text: str) -> list[int]:
        """Case and punctuation are left out, as is usual for a word error rate."""
        words = WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'"))
        if len(words) > MAX_WORDS:
            raise ProtocolError(f"gave a text of {len(words):,} words in one step, over the limit of {MAX_WORDS:,}")
        return [self._numbers.setdefault(word, len(self._numbers)) for word in words]


def sha256(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of a folder's files. Raises OSError."""
    if path.is_dir():
        return _of_mapping({file.relative_to(path).as_posix(): sha256(file) for file in _files(path)})
    if path.exists() and not path.is_file():
        raise OSError(0, "it is neither a file nor a folder")  # reading a pipe would take its bytes from the program
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamps(path: Path) -> dict[Path, tuple[int, ...]]:
    """Changes whenever a file there is written, even with the same bytes. Raises OSError."""
    statuses = {file: file.stat() for file in (_files(path) if path.is_dir() else [path]) if file.exists()}
    return {file: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in statuses.items()}


def data_of(inputs: Mapping[str, Path]) -> Data:
    hashes = {}
    for name, path in inputs.items():
        try:
            hashes[name] = sha256(path)
        except OSError as error:
            raise InputError(f"inputs.{name}: cannot read {error.filename or path}: {error.strerror}") from None
    return Data(source="command", sha256=_of_mapping(hashes), tokens=0, whole=True, inputs=hashes)


def _of_mapping(hashes: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def _files(folder: Path) -> list[Path]:
    """Hidden files and Python's caches are left out: they differ between two copies of the same folder."""

    def fail(error: OSError) -> None:
        raise error

    found: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        found += [file for name in names if not name.startswith(".") and (file := Path(root, name)).is_file()]
        if len(found) > MAX_FILES:
            raise OSError(0, f"it holds over {MAX_FILES:,} files, which is the limit")
    return found
