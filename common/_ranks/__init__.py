"""A job's processes: who they are, how they talk, and how they stop."""
