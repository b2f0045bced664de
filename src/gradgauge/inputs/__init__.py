"""The arguments of a call, and the files that hold them."""
