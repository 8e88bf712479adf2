"""The command line, workloads, the measuring harness and one runner per family."""
