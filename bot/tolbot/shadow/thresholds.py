"""Where the shadow draws its lines. `docs/diagnosis.md` lists them, and `benchmarks/cases` measures them."""

# Twins agree if their gap is at most this share of the rounding error, and differ if it is this many times as much.
AGREE, DIFFER = 0.05, 2.0
# The same where both sides are followed all the way from their inputs, so that right code leaves no gap at all.
DIFFER_IF_FOLLOWED = 0.2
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
# A formula loses too much from this many times its floor: with a 16-bit step, and without.
UNSTABLE_IN_16_BITS, UNSTABLE = 2.5, 32.0
CHANCE_OF_FEW = 2
COARSER_THAN_LAST_ROUNDING = 6.0
FUSED = 2
LONG_SUM = 16
# The same where errors are weighed as a check with both `atol` and `rtol` weighs them.
UNSTABLE_WHERE_SMALL = 100.0
# The same for an input that is turned into something else and back.
ROUND_TRIP = 1000.0
# The same where most of the error comes from a narrow table, or from a 16-bit running sum of this many terms or more.
AGAINST_CONVENTION, MANY_TERMS = 3.0, 48
# The other side proves that it can be done better if it errs this many times less at the same precision.
WITNESS = 6.0
# A quantiser whose codes get less far than this towards an end of their range throws precision away.
REACH = 0.75
# A remedy for plain rounding is a small change: at most this many lines. One for a fault may take more.
SMALL_REMEDY, LARGEST_REMEDY = 3, 8
BITS_BEYOND_CHANCE = 10
DISTINCT_ROUND_VALUES = 4
SAME_FIGURE = 0.02
BORNE_OUT = 4
LOOP_BODY, LOOP_TURNS = 5, 4
