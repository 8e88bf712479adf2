"""The one way an optimization declines to run."""


class Unsupported(Exception):
    """The optimization cannot take effect on this device, model or install. The message says why, and the fix."""


class NeedsCuda(Unsupported):
    """It would run on a CUDA GPU."""
