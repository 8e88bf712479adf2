"""What runs in an arm's own process: its job, the checks, the clock, the meters and the reference."""
