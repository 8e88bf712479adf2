"""The padded way to train on documents, as a careful script has it, for packing to be measured against."""

from dataclasses import replace

import torch

from ...optim.batch import IGNORE, Batch

# Like a collator's `pad_to_multiple_of`: kernels see few lengths, each a whole number of tiles.
LENGTH_MULTIPLE = 16

Part = tuple[slice, slice]  # a micro-batch's rows and columns


def padded_rows(batch: Batch, tokens_at_once: int) -> tuple[Batch, list[Part]]:
    """One document in each row, longest first, and micro-batches that are each padded only to their own longest."""
    rows = batch.unpacked()
    count, width = rows.ids.shape
    rows = rows.padded_to(count, width + -width % LENGTH_MULTIPLE)
    needed = ((rows.targets != IGNORE) * torch.arange(1, rows.ids.shape[1] + 1)).amax(1).clamp(min=1)
    lengths, order = (needed + -needed % LENGTH_MULTIPLE).sort(descending=True, stable=True)
    parts, start = [], 0
    while start < count:
        length = int(lengths[start])
        end = start + max(tokens_at_once // length, 1)
        parts.append((slice(start, end), slice(length)))
        start = end
    return replace(rows, ids=rows.ids[order], targets=rows.targets[order]), parts
