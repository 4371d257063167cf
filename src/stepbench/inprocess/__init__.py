"""The functions that work on the caller's own objects, in the caller's own process."""
