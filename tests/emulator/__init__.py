"""Runs CUDA C++ for Hopper on the host, strictly. docs/emulator.md says what it checks and what it cannot."""

from tests.emulator.errors import EmulatorError
from tests.emulator.module import Module, build
from tests.emulator.tensor_maps import encode_im2col, encode_tiled

__all__ = ["EmulatorError", "Module", "build", "encode_im2col", "encode_tiled"]
