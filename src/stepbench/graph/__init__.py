"""The whole step as one graph: tracing it, what it costs, and fitting it to a memory budget."""
