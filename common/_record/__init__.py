"""A cache's record: what it was made from, and who is writing to it."""
