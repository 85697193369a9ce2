"""Joins the tapes of a distributed test's ranks at their collectives."""
