"""PyTorch's graph capture, as strict as this process allows."""

import sys


def capturing(graph, **keywords):
    """On a GPU, JAX polls its streams from a thread of its own, which spoils a long capture in global mode."""
    import torch

    bridge = sys.modules.get("jax._src.xla_bridge")
    mode = "thread_local" if bridge and bridge.backends_are_initialized() else "global"
    return torch.cuda.graph(graph, capture_error_mode=mode, **keywords)
