"""The parts of common/pipelines.py: load a pipeline's text encoders, and call them as it would."""
