"""Turns measurements into findings. It does no I/O: results and tolerances go in, and a report comes out."""
