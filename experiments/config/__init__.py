"""Typed settings, how they are composed, and the error for bad ones."""
