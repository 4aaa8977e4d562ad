"""Which tile suits a product, by one model of its time for every device and type.

problems        a product as the model sees it
engines         the ways to multiply, each with its candidate tiles
cpu             a CPU's tiles, which follow the problem
shares          the part of a tile that each of a CPU's programs fills
model           the time of a tile, from a few rates. `python -m benchmarks.costs` measures and fits them
configurations  the candidates in the order of their times, as a launch's keywords
"""
