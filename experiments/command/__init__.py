"""Outside programs as arms."""

from ..families import Family
from .bench import CommandBench
from .settings import CommandConfig

FAMILY = Family(CommandConfig, CommandBench)
