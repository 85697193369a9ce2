"""Decides which tolerances to offer. No other package puts a suggestion, a candidate or an edit into a finding."""
