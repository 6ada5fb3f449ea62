"""The stages of a job, the loop that runs them, and the entry point of a job's process.

Start at `loop.py`.
"""
