"""The folder that a conversion's results go to, which may also hold the user's own files.

The client cannot import this package, and keeps the same rules in its own `destination` and
`ownership`. The two must agree on the names of the lock and the record, and on what is owned.
"""
