"""Saved ground truth and predictions: one reader for each format, and the steps that join two sides into one state."""
