"""Measures what quantizing costs: error, size and time."""


class MeasureError(ValueError):
    """No figures can be given. The message starts with the name of what is at fault."""
