"""What a suite declares: routines, their variants and their workloads."""
