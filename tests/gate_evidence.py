"""The smallest evidence that passes the gate when it is its own reference and control."""

from gpu_receipts.receipts.evidence import After, Movement, StepProbe

SKETCHES = {"w": [2.0, 1.0, -3.0]}
MOVEMENT = Movement(tensors={"w": [0.5, 0.5, 0.0]})
STEP = StepProbe(coasting=MOVEMENT, coasted=True, decay=0.0, still=0.0, clipped=MOVEMENT, following=MOVEMENT)
EVIDENCE = {"losses": [5.0, 4.5, 4.25], "gradients": SKETCHES, "update": SKETCHES, "optimizer": SKETCHES, "step": STEP}
COASTING = {"coasting": MOVEMENT, "coasted": True, "decay": 0.0}
AFTER = After(losses=[4.1, 4.3, 4.7, 4.1], still=0.0, rate=MOVEMENT, gradient=MOVEMENT, **COASTING)
