"""Public names for the meter of an arm of your own."""

from .worker.meters import Meter, meter_for

__all__ = ["Meter", "meter_for"]
