"""Many experiments from one command line."""
