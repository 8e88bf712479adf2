"""`gpu-receipts verify`: check receipts against their own raw data."""

from argparse import Namespace

from ...receipts.store import ReceiptError
from ...receipts.table import complain, printable
from ...receipts.verify import examine, remarks


def main(arguments: Namespace) -> int:
    status = 0
    for source in arguments.receipts:
        try:
            receipt, problems = examine(source)
        except ReceiptError as error:
            complain(f"{source}: {error}")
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
