"""Keeping a script that is only being measured from changing the user's work.

    start.py       installs the rest, before the script runs and in each Python process that it starts
    changes.py     the record of what the script has written and deleted, which its processes share
    overlay.py     a copy-on-write view of the file system: writes go to a scratch folder, and reads see them
    caches.py      tells a library that fills its cache from a script that writes into the same folder
    redirect.py    sends `open` and the functions of `os` through the view
    native.py      does so for libraries that open files in native code
    programs.py    passes the view on to subprocesses
    commands.py    `mkdir`, `cp`, `rm` and the like, within the view
    hub.py         drops uploads to the Hugging Face Hub
    trackers.py    keeps experiment trackers from starting a run

A write that gets past the view fails: see `base/landlock.py` and `study/script/write_guard.c`.
"""
