"""featcache: cached encoder features for training generative models.

A build places the four scripts, `common` and `datasets` beside this file.
"""
