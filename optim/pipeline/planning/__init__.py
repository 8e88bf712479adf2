"""The choice of a schedule and of the layers in each stage, from measured costs."""
