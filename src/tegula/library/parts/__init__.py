"""Full float32 on tensor cores, as three products of float16.

A *line* is a row of a or a column of b. Each is scaled by a power of two, so that its largest element just fits
float16, and each element is then cut in two:

    x = high + low / 2¹¹            a b = a.high b.high + (a.high b.low + a.low b.high) / 2¹¹

That holds 23 of an element's 24 bits, down to 2⁻²⁷ of its line's largest. A result for which this may not be enough
comes out as NaN, as those of infinities do anyway, and the op computes its tile again with FMAs.
"""
