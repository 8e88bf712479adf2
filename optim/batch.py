"""One optimizer step's worth of sequences, with its real tokens counted."""

from dataclasses import dataclass

import torch
from torch import Tensor

IGNORE = -100


@dataclass(frozen=True)
class Batch:
    """Host tensors of shape [sequences, length], all int64. Build one with `Batch.of`."""

    ids: Tensor
    targets: Tensor
    """Already shifted: `targets[b, t]` is what position t must predict, or IGNORE."""
    positions: Tensor | None
    """Restarts at 0 with each document, and attention stays inside each. None means plain causal attention."""
    tokens: int
    """Real tokens: padding is not counted."""
    target_count: int
    """What the summed loss is divided by, whichever way the batch is split into micro-batches."""

    @classmethod
    def of(
        cls,
        input_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> "Batch":
        """Take a batch as Transformers does: `labels` unshifted (default: the ids), padding on the right.

        `document_ids` marks packed documents: a new one starts wherever the value changes.
        """
        if input_ids.ndim != 2 or 0 in input_ids.shape:
            raise ValueError(f"expected input_ids of shape [sequences, length], found {list(input_ids.shape)}")
        for name, other in (("labels", labels), ("attention_mask", attention_mask), ("document_ids", document_ids)):
            if other is not None and other.shape != input_ids.shape:
                raise ValueError(f"expected {name} of shape {list(input_ids.shape)}, found {list(other.shape)}")
        ids = input_ids.to("cpu", torch.int64)
        targets = torch.full_like(ids, IGNORE)
        targets[:, :-1] = (ids if labels is None else labels.cpu())[:, 1:]
        tokens, positions = ids.numel(), None
        if attention_mask is not None:
            real = attention_mask.cpu().bool()
            if (real[:, 1:] & ~real[:, :-1]).any():
                raise ValueError("expected padding on the right; set the tokenizer's padding_side to 'right'")
            targets[:, :-1].masked_fill_(~real[:, 1:], IGNORE)
            tokens = int(real.sum())
        if document_ids is not None:
            starts = torch.ones_like(ids, dtype=torch.bool)
            starts[:, 1:] = document_ids.cpu().diff(dim=1) != 0
            targets[:, :-1].masked_fill_(starts[:, 1:], IGNORE)
            index = torch.arange(ids.shape[1])
            positions = index - (index * starts).cummax(dim=1).values
        return cls(ids, targets, positions, tokens, int((targets != IGNORE).sum()))
