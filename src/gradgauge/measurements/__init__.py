"""Time, memory and error of a variant, in the process at hand."""
