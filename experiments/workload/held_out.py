"""Split a stream into training and held-out documents, by their hashes. Equal documents land on the same side."""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..config.errors import InputError
from .seeded import hashed
from .stream import Stream

MOST_SHARE = 0.1  # of the data
PASSAGE = 256  # tokens, on average
WINDOW = 8  # tokens, which decide whether a long document is cut after them
CHUNK = 2**20

Indices = NDArray[np.int64]


def split(stream: Stream, tokens: int) -> tuple[Stream, Stream]:
    """The training documents and the held-out ones, which hold about so many tokens and none twice.

    Neither the order of the records nor any seed has a say in which those are.
    """
    wanted = max(min(tokens, int(MOST_SHARE * len(stream.ids))), 2)
    stops = _stops(stream, longest=max(wanted // 4, 2))
    lengths, hashes = np.diff(stops, prepend=0), _hashes(stream, stops)
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    # A line of a book means little without those before it, so a text file's lines are held out in passages. Where
    # most lines are repeats, no passage would have a line of its own, and each line stands alone.
    keys = hashes
    if stream.source == "text" and 2 * lengths[firsts].sum() > len(stream.ids):
        last = hashed(hashes) % np.uint64(PASSAGE) < lengths.astype(np.uint64)
        starts = np.flatnonzero(np.append(True, last[:-1]))
        # All of its lines give a passage its key, since one footer may end thousands.
        keys = hashed(np.add.reduceat(hashes, starts))[np.cumsum(last) - last]
    # The lowest keys are held out. A document takes the highest among its copies, so it goes only if all of them do.
    highest = np.zeros(len(firsts), np.uint64)
    np.maximum.at(highest, kinds, keys)
    order = np.lexsort((firsts, highest))
    enough = int(np.searchsorted(np.cumsum(lengths[firsts][order]), wanted))
    held = highest < highest.max()
    held[order[enough + 1 :]] = False  # the last passage is cut short
    if not held.any():
        raise InputError(
            f"data.path: its {len(stream.ids):,} tokens hold too few different documents to keep any out of training"
        )
    once = np.zeros(len(stops), np.bool_)
    once[firsts[held]] = True
    ends = stream.ends.copy()
    ends[stops - 1] = True
    return _part(stream, np.repeat(~held[kinds], lengths)), _part(replace(stream, ends=ends), np.repeat(once, lengths))


def _stops(stream: Stream, longest: int) -> Indices:
    """Where each document ends. Text in a longer one, as a token file with no ends is, is cut into passages.

    The last few tokens decide on a cut, so a stretch that occurs twice is cut alike in both places.
    """
    ends = stream.ends.copy()
    ends[-1] = True
    stops = np.flatnonzero(ends) + 1
    starts, spacing = np.append(0, stops[:-1]), np.uint64(min(PASSAGE, longest))
    long = (stops - starts > max(longest, PASSAGE)) & (stream.trained is None)
    for start, stop in zip(starts[long], stops[long], strict=True):
        for at in range(start + WINDOW, stop, CHUNK):
            end = min(at + CHUNK, stop)
            windows = (stream.ids[at - back : end - back] for back in range(WINDOW))
            ends[at:end] |= hashed(*windows) % spacing == 0
    return np.flatnonzero(ends) + 1


def _hashes(stream: Stream, stops: Indices) -> NDArray[np.uint64]:
    ids, bounds = stream.ids.astype("<u4").data, stops.tolist()
    digests = (hashlib.blake2b(ids[a:b], digest_size=8).digest() for a, b in zip([0, *bounds], bounds, strict=False))
    return np.frombuffer(b"".join(digests), "<u8")


def _part(stream: Stream, chosen: NDArray[np.bool_]) -> Stream:
    trained = None if stream.trained is None else stream.trained[chosen]
    return replace(stream, ids=stream.ids[chosen], ends=stream.ends[chosen], trained=trained)
