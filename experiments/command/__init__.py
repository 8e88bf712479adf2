"""Outside programs as arms."""
