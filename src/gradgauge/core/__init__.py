"""Plain data and small helpers that every other part uses: calls, tensors, files and errors."""
