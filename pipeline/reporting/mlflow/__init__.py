"""Mirroring a run folder in MLflow."""
