"""Deciding what there is to do: the data set, compared with the cache and its record."""
