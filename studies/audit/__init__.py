"""The audit on real models: its false alarms, its catches and its cost."""
