"""Results: what they were made from, and the files that keep them."""
