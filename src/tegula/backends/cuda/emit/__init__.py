"""From scheduled IR to the statements that one thread runs, and from those to CUDA C++.

kernel.py walks the ops. Each op loops over its registers, and asks tiles.py for its operands' elements.
"""
