"""Expected errors, which services must distinguish from bugs."""


class SetupError(Exception):
    """The configuration prevents startup. The message is one line, and contains no secret."""


class Unavailable(Exception):
    """A node or the store returned no usable reply. This never implies "absent" or "failed"."""
