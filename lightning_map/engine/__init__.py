"""Ranking, matching and curves on flat tensors, for any geometry and any protocol."""
