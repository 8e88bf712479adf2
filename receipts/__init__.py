"""The receipt: its schema, statistics and checks. Nothing here imports torch."""
