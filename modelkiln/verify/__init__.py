"""Test inputs, the reference outputs, and comparison with them.

The stage `inspect` runs the uploaded model on the CPU, once for each test input. `verify` then runs
the very file that will be published, and `validate` runs the engine, against those same outputs.
This is testing and not proof. A check has three parts:

- The domain is the set of inputs that the result is promised for (`domain`).
- The search chooses inputs from it that are likely to show a difference (`trials`, `mask_inputs`,
  `sequences` and `aimed_inputs`).
- The referee decides whether a difference is a fault (`compare`, `referee` and `excuses`).
"""
