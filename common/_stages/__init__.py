"""A sample's way through a rank: read, prepare, batch, encode, write. `work.py` joins the stages."""
