"""From a Python function to tile IR."""

from tegula.frontend.reads import Reads, Test
from tegula.frontend.translation import translate

__all__ = ["Reads", "Test", "translate"]
