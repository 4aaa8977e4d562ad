"""Tensor maps, under the rules of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col.

Arguments are the driver's: the contiguous axis comes first, and it has no entry in `strides_bytes`.
The 128 bytes are the emulator's own layout, `TensorMap` in runtime/machine.h.
"""

import struct
from collections.abc import Sequence

from tests.emulator.errors import EmulatorError

# By CUtensorMapDataType.
ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
FIRST_FLOAT = 6
ADDRESS_OFFSET = 8  # in a map
Sizes = Sequence[int]


def encode_tiled(
    dtype: int,
    address: int,
    shape: Sizes,
    strides_bytes: Sizes,
    box: Sizes,
    element_strides: Sizes,
    swizzle_bytes: int,
    fill_nan: bool,
) -> bytes:
    _require(len(box) == len(shape), f"the box {box} needs one side for each axis of {shape}")
    _require(all(1 <= side <= 256 for side in box), f"each side of the box {box} must be from 1 to 256")
    return _encode(dtype, address, shape, strides_bytes, box, element_strides, swizzle_bytes, fill_nan, (), ())


def encode_im2col(
    dtype: int,
    address: int,
    shape: Sizes,
    strides_bytes: Sizes,
    lower_corner: Sizes,
    upper_corner: Sizes,
    channels: int,
    pixels: int,
    element_strides: Sizes,
    swizzle_bytes: int,
    fill_nan: bool,
) -> bytes:
    corners = lower_corner, upper_corner
    _require(3 <= len(shape) <= 5, f"im2col takes a rank from 3 to 5, not {len(shape)}")
    _require(all(len(corner) == len(shape) - 2 for corner in corners), "a corner needs one entry for each image axis")
    limit = {3: 32768, 4: 128, 5: 16}[len(shape)]
    _require(all(-limit <= x < limit for c in corners for x in c), f"corners must be from {-limit} to {limit - 1}")
    _require(all(n + up > low for n, low, up in zip(shape[1:], *corners, strict=False)), "the corners enclose nothing")
    _require(1 <= channels <= 256 and 1 <= pixels <= 1024, "a box has up to 256 channels and up to 1024 pixels")
    box = channels, pixels
    return _encode(dtype, address, shape, strides_bytes, box, element_strides, swizzle_bytes, fill_nan, *corners)


def _encode(dtype, address, shape, strides, box, steps, swizzle, fill_nan, lower, upper) -> bytes:
    rank = len(shape)
    _require(0 <= dtype < len(ELEMENT_BYTES), f"{dtype} is not a CUtensorMapDataType")
    _require(1 <= rank <= 5, f"the rank must be from 1 to 5, not {rank}")
    _require(len(strides) == rank - 1, f"rank {rank} takes {rank - 1} strides, not {len(strides)}")
    _require(address > 0 and address % 16 == 0, f"the address {address:#x} must be a positive multiple of 16")
    _require(all(1 <= size <= 2**32 for size in shape), f"each size in {shape} must be from 1 to 2^32")
    _require(
        all(0 <= s < 2**40 and s % 16 == 0 for s in strides), f"strides {strides} must be multiples of 16 below 2^40"
    )
    _require(
        len(steps) == rank and all(1 <= step <= 8 for step in steps), "each axis needs an element stride of 1 to 8"
    )
    _require(swizzle in (0, 32, 64, 128), f"the swizzle is 0, 32, 64 or 128 bytes, not {swizzle}")
    row = box[0] * ELEMENT_BYTES[dtype]
    _require(row % 16 == 0, f"the box's rows must be a multiple of 16 bytes, not {row}")
    _require(not swizzle or row <= swizzle, f"the box's rows of {row} bytes are wider than the swizzle of {swizzle}")
    _require(not fill_nan or dtype >= FIRST_FLOAT, "only floating-point elements can be filled with NaN")
    fields = [(shape, 5), (strides, 4), (box, 5), (lower, 3), (upper, 3), (steps, 5)]
    padded = [x for values, count in fields for x in (*values, *[0] * (count - len(values)))]
    return struct.pack("<4s4BQ5Q4Q5H6h5BB12x", b"TMA1", dtype, rank, swizzle, fill_nan, address, *padded, bool(lower))


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise EmulatorError(f"invalid tensor map: {rule}")
