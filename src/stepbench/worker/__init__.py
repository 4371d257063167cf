"""What runs in the worker processes. The server imports this package before torch, so keep it empty."""
