"""The right answers of operators that have no float64 kernel on the CPU, or another one on a card.

Each kind of device has one table, from an operator's name to its `Formula`.
"""
