"""Inside a replay process: Inductor's and Ascend's fallbacks to eager kernels, and the search for them."""
