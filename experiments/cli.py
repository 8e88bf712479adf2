"""The `gpu-receipts` command. Each subcommand imports only what it needs."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ..receipts.store import ReceiptError
from ..receipts.table import printable
from ..receipts.verify import examine, load, remarks
from .errors import InputError, first_line


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 an arm or a check failed, 2 bad usage or input, 130 interrupted."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an arm's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if argv[:1] == ["run"]:  # the rest of the line is Hydra's
            from .run import run

            return run(argv[1:])
        parser, commands = _parsers()
        known = commands.get(argv[0]) if argv else None
        arguments = known.parse_intermixed_args(argv[1:]) if known else parser.parse_args(argv)
        return arguments.command(arguments)
    except (InputError, ReceiptError) as error:
        _complain(error)
        return 2
    except MemoryError as error:
        _complain(f"the model or data is too large to prepare on this machine: {first_line(error)}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:  # even asking whether such a file exists raises this
        if error.errno != errno.ENAMETOOLONG:
            raise
        _complain(f"{str(error.filename)[:60]}...: {error.strerror}")
        return 2


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="gpu-receipts", description="Does this optimization make training faster without changing what is learned?"
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('gpu-receipts')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="measure an experiment and write its receipt; -m sweeps")
    for name, command, purpose in (
        ("verify", _verify, "check receipts against their own raw data"),
        ("reproduce", _reproduce, "run a receipt again, or a stand-in for a published claim"),
        ("compare", _compare, "show each arm's change between two receipts of one workload"),
        ("report", _report, "write receipts as a page, a document, a spreadsheet or a picture"),
        ("list", _list, "show the experiments, arms and published claims"),
        ("doctor", _doctor, "show the devices, the arms that can run, and what would spoil a measurement"),
    ):
        commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False).set_defaults(command=command)
    verify, reproduce, compare, report = (commands.choices[n] for n in ("verify", "reproduce", "compare", "report"))
    verify.add_argument("receipts", nargs="+", metavar="RECEIPT", help="a file or a published id")
    reproduce.add_argument("receipt", metavar="RECEIPT", help="a file or a published id")
    reproduce.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as data.path=FILE")
    reproduce.add_argument("--allow-commands", action="store_true", help="run the programs that the receipt names")
    reproduce.add_argument("--other-data", action="store_true", help="measure even if a hash is not the receipt's")
    compare.add_argument("before", metavar="A")
    compare.add_argument("after", metavar="B")
    gate = "exit with 1 if an arm of A is lost in B, or is surely slower and by more than this"
    compare.add_argument("--threshold", type=percent, metavar="PERCENT", help=gate)
    report.add_argument("receipts", nargs="+", metavar="RECEIPT", help="a file, a folder or a published id")
    report.add_argument("--out", required=True, metavar="FILE", help="ending in .html, .md, .csv, .svg or .png")
    return parser, dict(commands.choices)


def percent(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < 100:
        raise argparse.ArgumentTypeError(f"expected a percentage from 0 to under 100, found {text}")
    return value / 100


def _verify(arguments: argparse.Namespace) -> int:
    status = 0
    for source in arguments.receipts:
        try:
            receipt, problems = examine(source)
        except ReceiptError as error:
            _complain(f"{source}: {error}")
            status = 2
            continue
        if problems:
            status, outcome = max(status, 1), "does not verify"
        elif receipt.evidence != "measured":
            outcome = f"digest and arithmetic verified; its figures are {receipt.evidence}"
        else:
            outcome = "verified" if receipt.complete else "verified, but the run is incomplete"
        for line in (f"{source}: {outcome}", *(f"  {detail}" for detail in problems or remarks(receipt))):
            print(printable(line))
    return status


def _reproduce(arguments: argparse.Namespace) -> int:
    from .reproduce import reproduce

    return reproduce(arguments.receipt, arguments.overrides, arguments.allow_commands, arguments.other_data)


def _compare(arguments: argparse.Namespace) -> int:
    from ..receipts.compare import compare, regressions, render, undecided
    from ..receipts.table import line, show

    before, after = load(arguments.before), load(arguments.after)
    if stated := [receipt for receipt in (before, after) if receipt.evidence != "measured"]:
        raise InputError(f"{stated[0].id} is {stated[0].evidence}, with no samples to compare; try `reproduce`")
    comparison = compare(before, after)
    if found := comparison.other_work:
        more = f"; and {len(found) - 4} more" * (len(found) > 4)
        raise InputError(f"these are different workloads, which cannot be ranked: {'; '.join(found[:4])}{more}")
    show(render(comparison))
    if arguments.threshold is None:
        return 0
    if not any(change.counts for change in comparison.changes):
        raise InputError(f"{arguments.before} has no passing arm, so a threshold would check nothing")
    lost = regressions(comparison, arguments.threshold)
    passed = [line(f"No regression over {arguments.threshold * 100:g}%.", "bold")]
    show("", *[line(f"Regression: {reason}", "bold red") for reason in lost] or passed)
    show(*(line(f"Warning: {doubt}", "yellow") for doubt in undecided(comparison, arguments.threshold)))
    return 1 if lost else 0


def _report(arguments: argparse.Namespace) -> int:
    from ..receipts.report.collect import collect
    from ..receipts.report.output import write, writer

    render = writer(arguments.out)
    found = collect(arguments.receipts)
    for file, why in found.left_out:
        _complain(f"{file}: {why}")
    if found.receipts:
        write(arguments.out, render(found))
        left_out = f", {len(found.left_out):,} left out" * bool(found.left_out)
        print(printable(f"Report: {arguments.out} (receipts: {len(found.receipts):,}{left_out})"))
    return found.status


def _list(arguments: argparse.Namespace) -> int:
    from .listing import listing

    return listing()


def _doctor(arguments: argparse.Namespace) -> int:
    from .doctor import doctor

    return doctor()


def _complain(message: object) -> None:
    print(f"gpu-receipts: {printable(message)}", file=sys.stderr)
