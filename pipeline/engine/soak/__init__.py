"""The burn-in: long load, with every launch compared. docs/reference/soak.md has the method."""
