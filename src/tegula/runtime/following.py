"""Makes the work that goes with a launch, such as a hook's or an allocator's, follow it into its stream."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from tegula.driver.streams import BorrowedStream
from tegula.runtime.arrays import ArrayView


@contextmanager
def following(views: Iterable[ArrayView], stream: int) -> Iterator[None]:
    """Selects the stream, in Tegula and in the arrays' libraries."""
    by_library = {view.adapter: (view, view.device) for view in views if view.device}
    with ExitStack() as stack:
        for adapter, (view, device) in by_library.items():
            stack.enter_context(BorrowedStream(device, stream))
            stack.enter_context(adapter.on_stream(view, stream))
        yield
