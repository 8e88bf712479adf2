"""Public names for an arm of your own."""

from .worker.job import Job, Subject

__all__ = ["Job", "Subject"]
