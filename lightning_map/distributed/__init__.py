"""What several processes need: the exchange of their records, and the search for repeated images."""
