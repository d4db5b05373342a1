"""Checks for anyone who tests a GPU kernel."""

from ._compare import assert_close, assert_equal

__all__ = ["assert_close", "assert_equal"]
