"""The failures that the pipeline expects, each with a message meant for the user."""


class UsageError(Exception):
    """Nothing can run: a bad option or file, or a missing device. The exit status is 2."""


class Unsupported(Exception):
    """A backend declines a problem, or cannot exist on this machine."""


class BuildFailed(Exception):
    """A kernel did not compile or load. The message is the compiler's own."""


class KernelError(Exception):
    """A launch or the device reported an error."""


class WrongOutput(Exception):
    """A kernel handed back something that cannot be the product."""


class MachineFault(UsageError):
    """The machine failed, as by running out of memory. The work stays unfinished, and unblamed."""
