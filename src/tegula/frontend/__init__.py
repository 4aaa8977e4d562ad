"""From a Python function to tile IR."""

from tegula.frontend.translation import translate

__all__ = ["translate"]
