"""Readers for the inputs that shards are made from: tars, folders, zips and tables."""
