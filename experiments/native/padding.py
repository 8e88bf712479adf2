"""The padded way to train on documents, as a careful script has it, for packing to be measured against."""

from ...optim.batch import Batch

# Like a collator's `pad_to_multiple_of`: kernels see few lengths, each a whole number of tiles.
LENGTH_MULTIPLE = 16


def padded_rows(batch: Batch) -> Batch:
    """One document in each row, padded to the batch's longest."""
    rows = batch.unpacked()
    count, length = rows.ids.shape
    return rows.padded_to(count, length + -length % LENGTH_MULTIPLE)


def rows_within(tokens: int, length: int) -> int:
    """Short rows go many at a time, so that a padded micro-batch is as large as a packed one."""
    return max(tokens // length, 1)
