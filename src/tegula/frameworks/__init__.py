"""The adapters of PyTorch, TensorFlow and JAX, each imported when its arrays appear, and what their graphs share."""
