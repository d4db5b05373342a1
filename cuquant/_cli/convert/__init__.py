from .summary import run

__all__ = ["run"]
