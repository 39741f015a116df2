"""One HTML file that shows a whole evaluation, and needs no network."""
