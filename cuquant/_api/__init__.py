"""The public functions and classes: each checks its arguments, and hands an operation to a back end."""
