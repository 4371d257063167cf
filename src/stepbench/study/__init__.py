"""Planning a grid, running it in worker processes, and comparing its rows. Never imports torch."""
