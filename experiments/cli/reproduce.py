"""`gpu-receipts reproduce`: run a receipt again, or a stand-in for a published claim."""

from argparse import Namespace

from ..reproduce.rerun import reproduce
from .measuring import measure


def main(arguments: Namespace) -> int:
    return reproduce(arguments.receipt, arguments.overrides, measure, arguments.allow_commands, arguments.other_data)
