"""`compile_step`. docs/compile-step.md describes each technique."""
