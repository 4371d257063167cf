"""The parent's side of a user's script, for `watch`, `boost` and a script that is a MODEL.

`process.py` starts the script and reads its messages, and `row.py` turns them into a row. `trial.py` runs a
script for a few steps, without letting it change anything.
"""
