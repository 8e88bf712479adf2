"""The `gpu-receipts` command. Each subcommand imports only what it needs."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from .errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 an arm or a check failed, 2 bad usage or input, 130 interrupted."""
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        if argv[:1] == ["run"]:  # the rest of the line is Hydra's
            from .run import run

            return run(argv[1:])
        arguments = _parser().parse_args(argv)
        return arguments.command(arguments)
    except InputError as error:
        _complain(error)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-receipts", description="Does this optimization make training faster without changing what is learned?"
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('gpu-receipts')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="measure an experiment and write its receipt")
    verify = commands.add_parser("verify", help="check receipts against their own raw data")
    verify.add_argument("receipts", nargs="+", metavar="RECEIPT")
    verify.set_defaults(command=_verify)
    return parser


def _verify(arguments: argparse.Namespace) -> int:
    from ..receipts.store import ReceiptError, read_document
    from ..receipts.table import printable
    from ..receipts.verify import verify

    status = 0
    for path in arguments.receipts:
        try:
            document = read_document(path)
            problems = verify(document)
        except ReceiptError as error:
            _complain(f"{path}: {error}")
            status = 2
            continue
        if problems:
            status = max(status, 1)
            print(printable(f"{path}: does not verify"))
            for problem in problems:
                print(printable(f"  {problem}"))
        else:
            print(printable(f"{path}: verified{'' if document['complete'] else ', but the run is incomplete'}"))
    return status


def _complain(message: object) -> None:
    from ..receipts.table import printable

    print(f"gpu-receipts: {printable(message)}", file=sys.stderr)
