"""The Python interface. It needs neither Hydra nor MLflow."""
