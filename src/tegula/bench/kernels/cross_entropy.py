# mypy: ignore-errors
"""Each row's cross-entropy loss with its gradient, for vocabularies too large for one tile.

The first pass keeps a running maximum and rescales the running sum whenever that grows. The second writes the gradient.
"""

import tegula
import tegula.language as tl

CONFIGS = [{"BLOCK": 4096, "num_warps": 8}, {"BLOCK": 8192, "num_warps": 16}, {"BLOCK": 32768, "num_warps": 32}]


@tegula.jit
def cross_entropy_kernel(
    logits_ptr, labels_ptr, loss_ptr, gradient_ptr, stride, n_classes, ignore_index, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    gradient_ptr += row * stride
    label = tl.load(labels_ptr + row)
    if label == ignore_index:
        for start in range(0, n_classes, BLOCK):
            classes = start + tl.arange(0, BLOCK)
            tl.store(gradient_ptr + classes, 0.0, mask=classes < n_classes)
        tl.store(loss_ptr + row, 0.0)
        return

    largest = -float("inf")
    total = 0.0
    for start in range(0, n_classes, BLOCK):
        classes = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + classes, mask=classes < n_classes, other=-float("inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest))
        largest = new_largest
    log_total = largest + tl.log(total)
    tl.store(loss_ptr + row, log_total - tl.load(logits_ptr + label).to(tl.float32))

    for start in range(0, n_classes, BLOCK):
        classes = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + classes, mask=classes < n_classes, other=-float("inf")).to(tl.float32)
        probabilities = tl.exp(logits - log_total)
        gradient = tl.where(classes == label, probabilities - 1.0, probabilities)
        tl.store(gradient_ptr + classes, gradient, mask=classes < n_classes)


def cross_entropy(logits, labels, loss, gradient, config, ignore_index=-100):
    """`loss` receives a float32 for each row. A row labelled `ignore_index` gets zeros."""
    rows, classes = logits.shape
    return cross_entropy_kernel[(rows,)](logits, labels, loss, gradient, classes, classes, ignore_index, **config)
