"""From a command line to stages. The only code that knows Hydra."""
