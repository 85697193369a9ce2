"""Inductor's and Ascend's fallbacks to eager kernels, and the search for them in a replay process."""
