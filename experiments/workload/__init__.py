"""What every arm trains: models, data readers and the built-in stream."""
