"""Instruments. Each measures one thing about a step and knows nothing of grids or processes."""
