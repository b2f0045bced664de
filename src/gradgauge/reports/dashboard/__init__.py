"""The static site of `gradgauge report`."""
