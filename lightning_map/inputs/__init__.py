"""What users give, checked and kept as one typed state."""
