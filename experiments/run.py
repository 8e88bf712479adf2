"""Public names for running an experiment from Python."""

from .cli.measuring import measure
from .cli.run import run
from .families import compose

__all__ = ["compose", "measure", "run"]
