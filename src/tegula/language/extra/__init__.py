"""Functions beyond the core of the language, under the names that Triton gives them."""

from tegula.language.extra import cuda, libdevice

__all__ = ["cuda", "libdevice"]
