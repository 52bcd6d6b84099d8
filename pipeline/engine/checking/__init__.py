"""Deciding whether a kernel's launches were right."""
