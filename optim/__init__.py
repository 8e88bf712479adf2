"""The optimizations as a library, and the model they share."""
