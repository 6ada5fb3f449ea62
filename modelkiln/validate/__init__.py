"""Runs what was built, against the model's own results.

An engine runs on the inputs that `verify` used, with the same tolerance. Each profile gets every
input that it holds, and has a check of its own (`rounds`). An engine that agrees is timed
(`timings`). For one that does not, `layers` finds the first layer that differs, and `cure_plan`
chooses the cures to try. The targets `executorch` and `dlc` get that search too, but no cures and
no measurements.
"""
