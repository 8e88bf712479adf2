"""The devices and drivers that a run uses, and what else is using them."""
