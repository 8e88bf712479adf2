"""Everything that measures. docs/architecture.md says what each package holds and which process it runs in."""
