"""Inbound hooks: another system says that there is a new model, and a job is made of it."""
