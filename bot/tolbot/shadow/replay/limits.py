"""Where the shadow draws its lines. `docs/diagnosis.md` lists them, and `benchmarks/cases` measures them."""

# Twins agree if their gap is at most this share of the rounding error, and differ if it is this many times as much.
AGREE, DIFFER = 0.05, 2.0
# How many times its yardstick a side's error may be, in RMS and at the worst element. Then the same for one operator.
EXPLAINED = (3.5, 4.0)
EXPLAINED_FOR_ONE_OPERATOR = (2.5, 5.0)
# Past this, an opaque kernel's error is excess. Between the two limits it is in doubt.
CLEARLY_EXCESS = (4.5, 7.0)
# An opaque kernel is in doubt past this many times a tighter yardstick, such as the error of PyTorch's own kernels.
UNUSUAL = (4.5, 7.0)
# An element stands out when it errs this many times as much as its own yardstick and the typical one together.
OUTLIER = 16.0
# Small elements have a small rounding error. The twins' gap there is in doubt from this share of it.
AGREE_LOCALLY = 0.5
# An element's own rounding error comes from few draws, so only this many times as much is surely not chance.
BEYOND_CHANCE = 64.0
# An operator, or a flipped mask, matters if it makes this share of the failure.
MATTERS = 0.3
# A literal with fewer digits could hide a real difference.
ENOUGH_DIGITS = 3
