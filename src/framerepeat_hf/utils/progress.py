"""Progress bars that are displayed only for slow operations."""

from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

DISPLAY_DELAY_SECONDS = 2


def iterate_batches[T](items: Sequence[T], batch_size: int, description: str, unit: str) -> Iterator[list[T]]:
    """Yield `items` in batches, with a progress bar if there is more than one batch."""
    if len(items) <= batch_size:
        yield from [list(items)] if items else []
        return
    with create_progress_bar(description, len(items), unit) as progress:
        for start in range(0, len(items), batch_size):
            yield (batch := list(items[start : start + batch_size]))
            progress.update(len(batch))


def create_progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Return a progress bar that appears in a terminal or notebook after `DISPLAY_DELAY_SECONDS`."""
    return tqdm(desc=description, total=total, unit=unit, delay=DISPLAY_DELAY_SECONDS, leave=False, disable=None)
