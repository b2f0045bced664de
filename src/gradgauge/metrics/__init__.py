"""What is measured of a case, and how."""
