"""The search for the best tile sizes on a device."""
