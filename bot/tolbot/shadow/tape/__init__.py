"""The tape: a recording of every operator that a test runs, with its inputs and outputs."""
