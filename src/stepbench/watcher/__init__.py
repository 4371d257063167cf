"""What runs inside the process of a script under `stepbench watch`."""
