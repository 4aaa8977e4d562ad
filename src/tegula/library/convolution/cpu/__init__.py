"""The ways that only a CPU takes. A planner's kernels lie beside it.

contractions    products over all taps and channels, in the `loops` and `views` that `arrangements` chooses
lines, planes   depthwise layers, with channels last and first
phases          the ranges of results that take the same taps, which spare a copy with its `padding`
"""
