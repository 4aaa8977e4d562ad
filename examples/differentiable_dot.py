"""Two chained products with transposes, differentiated by PyTorch and by TensorFlow, and timed.

The gradients are further products with other flags, so nothing is transposed in memory. A GPU runs 2048x2048 matrices,
and a CPU 256x256. A framework that is not installed is left out.
"""

from importlib.util import find_spec

import numpy as np

import tegula
from tegula.ops import dot


def operands(on_gpu):
    side = 2048 if on_gpu else 256
    return np.random.default_rng(0).random((2, side, side), np.float32)


def report(framework, d, ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    side = d.shape[0]
    rate = 2e-3 * side**3 / tegula.bench_registry[d]
    print(f"{framework}, {side}x{side}: both gradients match, and the second product ran at {rate:.3f} TFLOP/s")


def in_pytorch():
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.tensor(x, device=device, requires_grad=True) for x in operands(device == "cuda"))
    c = dot(a, b, False, True, 1)
    d = dot(c, b, True, False, 1)
    ours, theirs = ([x.cpu() for x in torch.autograd.grad(y.mean(), (a, b))] for y in (d, (a @ b.T).T @ b))
    report("PyTorch", d, ours, theirs)


def in_tensorflow():
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
    values = operands(tf.config.list_physical_devices("GPU"))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        a, b = (tf.compat.v1.placeholder(tf.float32, x.shape) for x in values)
        c = dot(a, b, False, True, 1)
        d = dot(c, b, True, False, 1)
        gradients = [
            tf.gradients(tf.reduce_mean(y), [a, b]) for y in (d, tf.matmul(tf.matmul(a, b, False, True), b, True))
        ]
        _, (ours, theirs) = session.run([d, gradients], {a: values[0], b: values[1]})
    report("TensorFlow", d, ours, theirs)


if __name__ == "__main__":
    for module, run in ("torch", in_pytorch), ("tensorflow", in_tensorflow):
        run() if find_spec(module) else print(f"{module} is not installed")
