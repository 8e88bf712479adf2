"""`gpu-receipts list`: the experiments with their arms, and the published claims."""

from importlib import resources

from ..receipts.table import grid, hardware, line, rate_text, show
from ..receipts.verify import load, published
from .composing import CONFIGS, plain_values


def listing() -> int:
    files = [file.name for file in (resources.files(CONFIGS) / "experiment").iterdir()]
    rows, catalogs = [], {}
    for name in sorted(file.removesuffix(".yaml") for file in files if file.endswith(".yaml")):
        values = plain_values([f"experiment={name}"])
        rows.append([name, values["family"], ", ".join(values["arms"])])
        if name == values["family"]:
            catalogs[name] = values["arm"]
    show(line("Experiments: gpu-receipts run experiment=NAME", "bold"), grid(["name", "family", "runs the arms"], rows))
    rows = [
        [family, role, ", ".join(names)]
        for family, arms in catalogs.items()
        for role in ("baseline", "candidate", "peer")
        if (names := [name for name, arm in arms.items() if arm.get("role", "candidate") == role])
    ]
    show("", line("Arms: 'arms=[A,B]'", "bold"), grid(["family", "role", "arms"], rows))
    rows, credits = [], set()
    for receipt in map(load, published()):
        assert receipt.claim is not None
        claim = receipt.claim
        rates = "about " * claim.approximate + " to ".join(rate_text(arm.rate) for arm in receipt.arms)
        rows.append([receipt.id, hardware(receipt), rates, f"{claim.statement} ({claim.evidence})", receipt.limits[0]])
        credits.add(f'From "{claim.source}" by {claim.publisher}. Different workloads, not audited, and not a ranking.')
    table = grid(["id", "hardware", "reported tokens/s", "claim", "caveat"], rows)
    show("", line("Published claims: gpu-receipts reproduce ID", "bold"), table, *map(line, sorted(credits)))
    return 0
