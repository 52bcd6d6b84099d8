"""From options, whether typed or passed as keywords, to cases and settings."""
