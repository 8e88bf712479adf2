"""What a pipeline step did: its timeline and the activations that it held."""
