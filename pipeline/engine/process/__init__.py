"""Where the engine runs: in a supervised worker, or in the caller's process."""
