"""Worker processes, which contain the crashes and hangs of the code under test."""
