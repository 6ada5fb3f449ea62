"""The stages of a job, the loop that runs them, and the entry point of a job's process.

Start at `loop.py`. A candidate is an immutable value: a graph, how it was made, and the checks that
it has passed. A step makes a new candidate from one, and each new graph goes through `verify`
before `build` and `validate`. When a stage refuses a candidate, `search.py` picks the step that may
answer it, and a new round begins.
"""
