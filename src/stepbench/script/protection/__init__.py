"""Keeping a script that is only being measured from changing the user's work.

    overlay.py     a copy-on-write view of the file system: writes go to a scratch folder, and reads see them
    redirect.py    sends Python's file functions, and those of some native libraries, through that view
    refusal.py     makes any write that gets past it fail
    services.py    keeps the script from uploading to the Hub, and from starting a run in a tracker

All of it starts before the script does, in its process and in each Python process that it starts.
"""
