"""The Python interface. It runs in the calling process, so a crash is not contained."""
