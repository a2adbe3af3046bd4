"""The stages of the loop in `common/loop.py`."""
