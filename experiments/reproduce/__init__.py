"""A receipt or a published claim, run again."""
