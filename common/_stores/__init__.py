"""The stores behind the layouts: each names, writes, reads and lists a cache's outputs."""
