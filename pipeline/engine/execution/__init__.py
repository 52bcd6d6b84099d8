"""Launching a kernel: its buffers, its plan, and the blame when it fails."""
