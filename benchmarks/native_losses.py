"""Plot a receipt's loss curves, and each one's distance from the fp32 reference.

gpu-receipts run 'arms=[tuned,tuned-fp8]' protocol.parity_steps=300
python benchmarks/native_losses.py RECEIPT losses.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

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
    steps, figure = np.arange(1, len(reference) + 1), Figure(figsize=(8.5, 3), layout="constrained")
    curves, gaps = figure.subplots(1, 2, subplot_kw={"xlabel": "step"})
    print(f"reference: mean of the last {len(steps[-LAST_STEPS:])} losses {reference[-LAST_STEPS:].mean():.3f}")
    for arm in (arm for arm in receipt.arms if arm.parity.losses):
        losses = np.array(arm.parity.losses, float)
        curves.plot(steps, losses, label=f"{arm.name} ({arm.parity.precision})", linewidth=1)
        gaps.plot(steps, losses - reference, linewidth=1)
        print(f"{arm.name}: {losses[-LAST_STEPS:].mean():.3f}; largest distance {abs(losses - reference).max():.3f}")
    curves.plot(steps, reference, "k:", label="reference (fp32)", linewidth=1)
    curves.set_title("Loss, measured", loc="left")
    gaps.set_title("Loss less the reference's", loc="left")
    curves.legend(frameon=False)
    figure.savefig(arguments.picture, dpi=160)


if __name__ == "__main__":
    main()
