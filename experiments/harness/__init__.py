"""What the main process does in one experiment: the order of the arms, their processes and the progress shown."""
