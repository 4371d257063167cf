"""Data and arithmetic that the parent and the workers share. Nothing here imports torch."""
