"""Kernels as IR at any point of the pipeline, for tests of single passes. Nothing here runs NVRTC."""

import numpy as np

import tegula
import tegula.language as tl
from tegula.backends.cuda import schedule_kernel
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.targets import Target
from tegula.passes.pipeline import optimize


@tegula.jit
def product(a, b, c, k):
    sides = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for done in range(0, k, 64):
        x = tl.load(a + sides[:, None] * k + done + sides[None, :])
        y = tl.load(b + (done + sides[:, None]) * 64 + sides[None, :])
        total = tl.dot(x, y, total)
    tl.store(c + sides[:, None] * 64 + sides[None, :], total)


def scheduled(function, target, *arguments, **options):
    kernel = function.for_target("interpreter").compile(*arguments, **options).program.kernel
    return schedule_kernel(optimize(kernel), Target.named(target), Notes(), as_written=False, thrifty=False)


def scheduled_product(target, **options):
    a, b = (np.zeros((256, 256), np.float16) for _ in range(2))
    return scheduled(product, target, a, b, np.zeros((64, 64), np.float32), 256, **options)


def named(kernel, name):
    return [op for op in kernel.body.walk() if op.name == name]
