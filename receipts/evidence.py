"""What a receipt stores about what was trained, and the verdict on it."""

from typing import Annotated, Literal

from pydantic import Field

from .records import Count, Record, Sha256, Value, seldom

MAX_WORDS = 20_000  # in one transcript: about two hours of speech

Precision = Literal["fp32", "tf32", "bf16", "fp8"]
Sketch = Annotated[list[Value], Field(min_length=2, max_length=257)]
Sketches = dict[str, Sketch | None]
Transcript = Annotated[list[Count], Field(max_length=MAX_WORDS)]


class After(Record):
    """What one process showed when its timed passes were over."""


class Evidence(Record):
    """What a training run did. A sketch is a tensor's norm, then its seeded projections. Null means not finite."""

    losses: list[Value | None] = []
    rounded_losses: list[Value | None] = []
    """The reference only: each step's loss, had its weights been rounded to bf16."""
    gradients: Sketches = {}
    """Of the first step, before clipping."""
    update: Sketches = {}
    """Weights after the last gated step, less the initial ones."""
    optimizer: Sketches = {}
    """The same difference after the optimizer has run on fixed gradients."""
    sequences: list[Value | None] = seldom([])
    """For each sequence of a marked batch, the norm of the gradient that only it can cause."""


class Parity(Evidence):
    """An arm's evidence, and the verdict derived from it and the reference's."""

    after: list[After] = seldom([])
    """One for each of the arm's processes that was timed to its end."""
    outputs: list[Sha256] = seldom([])
    """Hashes of what an outside command put out, in order."""
    transcripts: list[Transcript] = seldom([])
    """Its texts with a number in place of each word, which gives the word error rate and keeps the text out."""
    precision: Precision | None = None
    passed: bool | None = None
    errors: dict[str, float | None] = {}
    failures: list[str] = []
