"""`gradgauge init`: the files that start a suite in a repository."""
