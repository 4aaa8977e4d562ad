"""Replaces itself with the alias. An import gives whatever `sys.modules` holds once the file has run."""

import sys

from tegula.compat import install

if __name__ == "triton":
    del sys.modules["triton"]
    install()
