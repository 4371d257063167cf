"""What a DataLoader's iterator knows of its worker processes."""


def workers_and_queue(iterator: object) -> tuple[int, int]:
    """The number of workers, and of the batches that they prepare ahead. Both are 0 without workers."""
    workers = getattr(iterator, "_num_workers", 0)
    return workers, workers * getattr(iterator, "_prefetch_factor", 0)
