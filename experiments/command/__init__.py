"""Outside programs as arms."""

from ..harness.bench import Family
from .bench import CommandBench
from .settings import CommandConfig

FAMILY = Family(CommandConfig, CommandBench)
