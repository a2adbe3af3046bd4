"""Plain programs that follow each original's recipe: its batch size, types, workers and way of writing.

They use the stock libraries, and none of featcache's loop, transforms or fast paths.
"""
