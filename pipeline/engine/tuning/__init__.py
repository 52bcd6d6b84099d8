"""Choosing among a backend's variants."""
