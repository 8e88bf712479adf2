"""Programs to measure with `experiment=command`. None of them imports gpu-receipts."""
