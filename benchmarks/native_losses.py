"""Plot a receipt's loss curves, and each one's distance from the fp32 reference.

gpu-receipts run 'arms=[tuned,tuned-fp8]' protocol.parity_steps=300
python benchmarks/native_losses.py RECEIPT losses.png
"""

import argparse
from pathlib import Path

import numpy as np

from gpu_receipts.receipts.report import figures, render
from gpu_receipts.receipts.verify import load

LAST_STEPS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("receipt")
    parser.add_argument("picture")
    arguments = parser.parse_args()
    receipt = load(arguments.receipt)
    if receipt.reference is None:
        parser.error("expected the receipt of a training run, which has a reference")
    reference = np.array(receipt.reference.losses, float)
    print(f"reference: mean of the last {len(reference[-LAST_STEPS:])} losses {reference[-LAST_STEPS:].mean():.3f}")
    for arm in (arm for arm in receipt.arms if arm.parity.losses):
        losses = np.array(arm.parity.losses, float)
        print(f"{arm.name}: {losses[-LAST_STEPS:].mean():.3f}; largest distance {abs(losses - reference).max():.3f}")
    path, charts = Path(arguments.picture), list(figures.losses(receipt))
    charts[0].title += f", {receipt.evidence}"
    path.write_bytes(render.picture(charts, path.suffix[1:]))


if __name__ == "__main__":
    main()
