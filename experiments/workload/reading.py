"""From text or records to a stream of tokens."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..config.errors import InputError
from ..config.training import DataConfig
from . import files, layouts
from .encoding import Encoder
from .records import TEXT_PIECE, Entry, Piece, Source
from .stream import Stream

MAX_SKIPPED = 10_000  # examples in a row that are too long
EXAMPLE_TOKEN_BYTES = 40  # the most memory that a token takes, until it is packed
LAYOUTS = "messages, conversations, prompt and completion, or instruction and output"

# What is counted, in the words of the warning.
NULL = "Records skipped because their text is null or blank"
UNANSWERED = "Records skipped because they hold no answer"
CUT_OFF = "Examples skipped because workload.seq_len cuts off their whole answer"
CUT_SHORT = "Examples cut short at workload.seq_len"


class Reading:
    """Turns text or records into at most `count` tokens."""

    def __init__(self, data: DataConfig, found: Mapping[Path, str], encoder: Encoder, count: int) -> None:
        self._data, self._encoder, self._count = data, encoder, count
        self._source, self._kind = Source(found), next(iter(found.values()))
        self._counts, self._remarks = Counter[str](), set[str]()

    def all(self, seq_len: int, require_room: Callable[[int], None]) -> Stream:
        """The first record that holds anything says whether the data is text or examples."""
        if self._kind == "text":
            return self._of_text(self._source.pieces(), [])
        name = self._data.text_field
        records, skipped = self._source.records({name.lower(), *layouts.FIELDS}), 0
        for entry in records:
            layout = layouts.layout_of(fields := layouts.by_name(entry[1]))
            has_example = layout is not None and any(fields[part] for part in layout)
            if has_example and (self._data.loss == "answers" or not isinstance(fields.get(name), str)):
                require_room(EXAMPLE_TOKEN_BYTES)
                self._counts[UNANSWERED] = skipped
                return self._of_examples(itertools.chain([entry], records), seq_len)
            if has_example:
                self._remarks.add(f"The field {name!r} was read whole; data.loss=answers reads the answers beside it.")
            if has_example or fields.get(name) not in (None, "") or not (layout or name in fields):
                records = itertools.chain([entry], records)
                break
            skipped += 1
        self._counts[NULL] = skipped
        return self._of_text(self._texts(records), self._encoder.end_ids)

    def _texts(self, records: Iterator[Entry]) -> Iterator[Piece]:
        name = self._data.text_field
        for where, record in records:
            if name not in (fields := record if name in record else layouts.by_name(record)):
                raise InputError(
                    f"{where} has no field {name!r}; its fields are {layouts.listed(record)}. Set data.text_field, "
                    f"or give every record {LAYOUTS}"
                )
            with files.named(where):
                text = layouts.text_of(fields, name)
            if text.strip():
                yield text, True
            else:
                self._counts[NULL] += 1

    def _of_text(self, pieces: Iterator[Piece], end: list[int]) -> Stream:
        parts, ends, total = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)], 0
        while total <= self._count and (group := _take(pieces, min(self._count + 1 - total, TEXT_PIECE))):
            encoded = self._encoder.encode([text for text, _ in group])
            parts.append(np.fromiter(itertools.chain.from_iterable(p for ids in encoded for p in (ids, end)), np.int32))
            stops = total + np.cumsum([len(ids) + len(end) for ids in encoded])
            ends.append(stops[np.array([ended for _, ended in group]) & (stops > 0)] - 1)
            total += len(parts[-1])
        return self._stream(np.concatenate(parts), np.concatenate(ends), total)

    def _of_examples(self, records: Iterator[Entry], seq_len: int) -> Stream:
        """Whole examples only, so that reading as many tokens as a receipt holds gives the same ones again."""
        parts, marks, total, in_a_row = [np.zeros(0, np.int32)], [np.zeros(0, np.bool_)], 0, 0
        for where, record in records:
            if (layout := layouts.layout_of(fields := layouts.by_name(record))) is None:
                there = layouts.listed(record)
                raise InputError(f"{where} needs {LAYOUTS}, as the records before it have; its fields are {there}")
            with files.named(where):
                if (example := layouts.example_of(fields, layout)) is None:
                    self._counts[UNANSWERED] += 1
                    continue
                ids, trained = self._encoder.example(example)
            if isinstance(example, layouts.Chat) and not self._encoder.has_template:
                self._remarks.add("The tokenizer has no chat template, so chats were laid out as 'User: ...'.")
            if self._data.loss != "all" and not trained[1:].any():  # such as a tool call that the template drops
                self._counts[UNANSWERED] += 1
                continue
            trained = trained[:seq_len] | (self._data.loss == "all")
            trained[:1] = False  # nothing comes before it to predict it
            if not trained.any():
                self._counts[CUT_OFF] += 1
                if (in_a_row := in_a_row + 1) == MAX_SKIPPED:
                    cause = f"workload.seq_len={seq_len} cuts off {MAX_SKIPPED:,} answers in a row whole"
                    raise InputError(f"{where}: {cause}; raise it")
                continue
            total, in_a_row = total + len(trained), 0
            if total > self._count and len(parts) > 1:
                break
            self._counts[CUT_SHORT] += len(ids) > seq_len
            parts.append(ids[:seq_len].copy())
            marks.append(trained)
        if self._counts[CUT_OFF] and not total:
            raise InputError(f"{self._data.path}: workload.seq_len={seq_len} cuts off every answer whole; raise it")
        self._count = max(self._count, len(parts[-1]))
        stream = self._stream(np.concatenate(parts), np.cumsum([len(part) for part in parts[1:]], dtype=int) - 1, total)
        return replace(stream, trained=np.concatenate(marks), decode=self._encoder.decode)

    def _stream(self, ids: NDArray[np.int32], lasts: NDArray[np.int64], read: int) -> Stream:
        ends, whole = np.zeros(len(ids), np.bool_), read <= self._count
        ends[lasts] = True
        total = read if whole else max(round(read / self._source.share), read)
        warnings = [f"{what}: {number:,}." for what, number in self._counts.items() if number]
        count = self._count
        return Stream(ids[:count], ends[:count], self._kind, whole, None, total, warnings, sorted(self._remarks))


def _take(pieces: Iterator[Piece], characters: int) -> list[Piece]:
    """The next pieces, up to about this many characters: a tokenizer is fastest on many texts at once."""
    group = []
    for piece in pieces:
        group.append(piece)
        characters -= len(piece[0])
        if characters <= 0:
            break
    return group
