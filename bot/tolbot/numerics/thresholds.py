"""Every tuned number that can change a cause or an offer, each with the case that needs it.

Budgets of time and memory are settings. Numbers that only pick a line or a word stay where they are used. A pair is a
limit on an error's RMS, then on its worst element. Score any change as `docs/scores.md` describes.
"""

# --- Tracing an operand by its values

# A match with part of a tensor counts if chance gives it once in 2^this. A bfloat16 value is in any large tensor.
BITS_BEYOND_CHANCE = 10
# Round values match a result only if this many differ. A literal `1.0` must not pass for a sum that came out as 1.
DISTINCT_ROUND_VALUES = 4
# A view is sought in this many of the latest results, for this many partial matches. A ReLU's zeros match anywhere.
RECENT_EXITS, MOST_PARTIAL_MATCHES = 32, 400
# This many first values tell how varied an array is. A slice may take these steps, as `x[::8]` and `x[::-1]` do.
FIRST_VALUES, SLICE_STEPS = 256, (1, 2, 3, 4, 5, 6, 7, 8, 10, 16, -1)
# A figure is followed through this many calls, as from `assert_ratio` into `get_error_ratio`.
MOST_CALLS = 4
# A figure is its difference's worst element if they agree to this share. bfloat16 rounds the test's own arithmetic.
SAME_FIGURE = 0.02
# A library's metric may show this many times the operands' greatest difference. A PSNR with a wrong peak shows more.
BORNE_OUT = 4
# A loop walks over tensors if it compares this many numbers from each. One loss a step is a result of its own.
NUMBERS_FROM_EACH = 2
# Up to this many values make a constant, whose dtype is a choice, as a 3×3 matrix does. More are data.
MOST_IN_A_CONSTANT = 16
# Where a side has no data, a shared table of this share of the result's size serves as data, as a `linspace` input.
TABLE_AS_DATA = 1 / 4

# --- Stored values and Python numbers

# A literal with fewer digits could hide a real difference: `[1.1, 2.2]` for 1.11 times `[1, 2]`.
ENOUGH_DIGITS = 3
# A number of up to this many digits is meant as it stands, as `0.999` is. Up to the second, it approximates one.
MEANT_DIGITS, TYPED_DIGITS = 6, 12
# Multiples of this, such as 3 or 0.25, are exact and have no last digit to be off by.
ROUND_STEP = 1 / 16
# Beyond this factor from one, a scalar is a mask's value or a guard against zero, and its rounding is no matter.
EXTREME_SCALAR = 1e30

# --- Whether the sides do the same mathematics

# Twins agree up to this share of the rounding error, and differ from this multiple. `n - 1` for `n` lies between.
AGREE, DIFFER = 0.05, 2.0
# The same where both sides are followed from their inputs, so that a bug under bfloat16's rounding is still called one.
DIFFER_IF_FOLLOWED = 0.2
# Against one element's own rounding, the gap is in doubt from this share. A row of small values is never written.
AGREE_LOCALLY = 0.5
# An element's rounding error comes from few draws, so only this many times as much is surely not chance.
BEYOND_CHANCE = 64.0
# Equal twins differ by up to this many units of their last bit, as two orders of a float64 sum do.
LAST_BITS = 8
# Twins this many times further apart than the real sides, over this many elements, show rounding on purpose.
ROUNDS_ON_PURPOSE, ENOUGH_TO_TELL = 3, 16
# Sides run one model if this share of their operators is the same. A model in 16 bits has further casts and branches.
ONE_MODEL = 0.7
# An operator, a mask or a side matters if it makes this share of the failure. A ReLU's near ties flip harmlessly.
MATTERS = 0.3
# The true result is zero if it is below this share of the error, as the sum of centred values is.
TRUTH_IS_ZERO = 1e-3

# --- Whether rounding explains a result

# How many times the expected error a side may make. A matmul sums its tiles in another order.
EXPLAINED = (3.5, 4.0)
# The same for one operator on its own real inputs. A backend's product is 2% too large.
EXPLAINED_FOR_ONE_OPERATOR = (2.5, 5.0)
# An operator that is off by more than this many ulps is not correctly rounded. A tie may go either way.
CORRECTLY_ROUNDED = 0.51
# A kernel that rounds inside is only in doubt below this many times its allowance, as a 16-bit interpolation is.
COARSE_IN_DOUBT = 10
# It may move values by this many half ulps, as fused attention does with its weights, in this many steps.
COARSE_HALF_ULPS, COARSE_STEPS = 2, 2.0
# Any other operator is only in doubt up to this many times float32's allowance, as with a fast `exp`.
LENIENT = 4
# An error is a wrong factor if that explains this share of it: a coarse kernel whose result is 1% too large.
SCALED_SHARE = 0.8
# Below this many elements, an RMS or a fitted factor is a matter of chance, as for a batch of eight losses.
ENOUGH_FOR_AN_RMS = 32
# Errors over this many times the expected, at under this share of elements, may be near ties, as in a kernel's argmax.
TIE_ERROR, TIE_SHARE = 2, 0.01
# A sum loses the root of its length over this many ulps. Kernels add in blocks, so a longer one loses no more.
SUM_ULPS_DIVISOR, LONGEST_CHAIN = 8, 4096
# An interpolation loses an ulp for this many pixels of its input, since its weights come from rounded coordinates.
PIXELS_AN_ULP = 4
# What a whole Triton or compiled kernel may lose, in ulps, where it is the reference for an opaque one.
ULPS_OF_A_PROGRAM = 4.0

# --- How many random draws estimate an error. Fewer elements need more, as a scalar loss does.

# For a side: the draws for up to so many elements. A larger result takes the last figure, and so does a large model.
DRAWS_BY_SIZE, FEWEST_DRAWS = ((32, 16), (1024, 8), (1 << 17, 4)), 2
COSTLY_WEIGHTS = 1 << 23
# For an operator, a traced kernel and a side's inputs: the draws up to this many elements, and then above.
SMALL_RESULT = 256
OPERATOR_DRAWS, KERNEL_DRAWS, INPUT_DRAWS = (6, 2), (6, 3), (8, 2)

# --- Opaque kernels

# Past this, the error is excess. Between `EXPLAINED` and this it is in doubt, as a fault of five rounding errors is.
CLEARLY_EXCESS = (4.5, 7.0)
# In doubt past this many times a tighter yardstick, such as PyTorch's own error. A float32 row sum is off by 1e-3.
UNUSUAL = (4.5, 7.0)
# An element stands out at this many times its own and the typical yardstick together, as one stale element does.
OUTLIER = 16.0
# A typical kernel loses this share of what the worst order of summation would. A split-K product must still pass.
TYPICAL_SHARE = 0.6
# A result may be scaled by this many half ulps, for a rounded `1 / sqrt(d)`, and this many times what chance gives.
ROUNDED_CONSTANT, SCALED_BY_CHANCE = 1.5, 4
# A kernel may cancel by this many ulps of float32 where the reference doesn't, as `1 + tanh(x)` does.
MAY_CANCEL = 4
# An opaque side with this many times the other's bits is as good as a twin: numpy's float64 against float32.
OWN_TWIN = 2
# TF32 explains an error that is at most this many times the imitated one, and falls to this share when that is taken
# off. A kernel may truncate other operands than the reference has, such as attention's weights.
TF32_AS_LARGE, TF32_LESSENED = 1.35, 0.95
# What is then left holds a wrong factor if that is above this, and this many times what chance gives.
TF32_FACTOR, TF32_BY_CHANCE = 2.0**-20, 8.0

# --- Instability: a formula's error as a multiple of the unavoidable error

# With a 16-bit step: a float16 sum of 64 rows has 4, and one of 32 terms under 3. Without: a one-pass variance has
# hundreds, and a float32 noise schedule 20.
UNSTABLE_IN_16_BITS, UNSTABLE = 3.0, 32.0
# Where a check with both `atol` and `rtol` weighs the small elements: `exp(x) - 1` near zero.
UNSTABLE_WHERE_SMALL = 100.0
# Where the inputs count as exact: sampling coordinates in float16, or a probability parked in a float16 buffer.
UNSTABLE_ON_EXACT_INPUTS = 6.0
# An input that is turned into something else and back is called unstable only from here: an angle through `acos`.
ROUND_TRIP = 1000.0
# The other side shows a better way if it errs this many times less at the same precision: an SVD, not a Gram matrix.
WITNESS = 6.0
# A formula's error counts up to this many times the real one. Compiled code rounds less often than its source says.
FUSED = 2
# Steps are to blame if widening them leaves under this share of the error, as a sum's accumulator does.
MENDED = 0.5
# A turn of a sum lies within this many steps of the last, and this many turns make a loop, as in a residual stream.
LOOP_BODY, LOOP_TURNS = 5, 4
# The last turn is sought along this many paths, so that a wide `cat` is cheap.
MOST_PATHS = 64
# From this many terms a sum is long, and float32 is the convention for it: 1,024 losses added one at a time.
LONG_SUM = 16

# --- Steps that are too narrow

# 16-bit arithmetic in a kernel is a slip from this many times the last rounding of a 16-bit result, or of a float32
# one: a convolution whose products are float16.
NARROW_INSIDE_16_BITS, NARROW_INSIDE_32_BITS = 6.0, 100
# A quantizer wastes its range if its codes get less far than this, as with an int8 scale of 63.
REACH = 0.75
# A rounding to fewer steps than this is a sign or a mask, and no quantizer.
FEWEST_STEPS = 3
# A cast to float8 quantizes if its values reach this share of the range. Unscaled weights underflow.
FLOAT8_REACH = 1 / 16

# --- The size of an offer

# A tolerance passes this many times the largest error seen, so that it holds on fresh inputs.
MARGIN = 1.5
# `rtol` is raised only where error follows magnitude, as for `exp`: it is at most this, varies from input to input by
# at most this factor, allows at most this share of what an `atol` would, and rests on this many elements.
LARGEST_RTOL, STEADY, TIGHTER, ENOUGH_FOR_AN_RTOL = 0.1, 3.0, 0.5, 16
# A tolerance above this share of the reference's RMS checks little, as for an ill-conditioned solve in 16 bits.
LARGEST_SHARE = 0.3
# An error that is not verified as rounding gets no candidate from this share of the values, as a score of 0 for 1, or a
# result that is halved. A reference of zeros has no size, so it counts as the second: a residual of 1e-6 keeps its own.
AS_LARGE_AS_THE_VALUES, SIZE_OF_ZEROS = 0.5, 1.0
# Where a language model's outsized values would force such an `atol`, one of these takes their part. The last is for a
# step between float8 codes. They are tried from an error of this share of the largest value.
MIXED_RTOLS, WORTH_MIXING = (0.02, 0.05, 0.1, 0.2), 1e-3
# A worst relative error of this many times the typical one lies where terms cancel, as in a matmul.
BY_CANCELLATION = 100
# Sizing gives at most 3 times the largest error, so a runner that proposes this many times is wrong.
OVERSIZED = 10
# Inputs to size on, inputs to confirm on, and rounds of that. A bug may show on one input in ten.
SIZING_INPUTS, CONFIRMING_INPUTS, CONFIRMING_ROUNDS = 16, 8, 3
# Steady errors on this many inputs and elements end sizing early, and this many confirm: a 512×512 product.
LEAST_INPUTS, LEAST_ELEMENTS, FEW_CONFIRMING_INPUTS = 5, 250_000, 3
# They are steady if the tolerance is this many standard deviations above their mean, in logarithms. GPT-2's worst
# logit in bfloat16 varies by a fifth, and a tolerance from five inputs then fails about as seldom as one from sixteen.
SETTLED_DEVIATIONS = 3.5

# --- Between runs

# A library that picks its kernel by timing leaves the error within this factor, and the RMS within this share.
RETUNED_ERROR, RETUNED_VALUES = 2.0, 1e-3
# A compiler's fallback is the fix if it cuts the error by this factor. Another fusion changes it by less.
TELLING_DROP = 10.0
# An error drifts at this many times the base's, as when an accumulator is narrowed.
DRIFT = 3
# With this few elements one error is a matter of chance, as for a loss, so it takes these multiples of the base's error
# and of the dtype's noise.
FEW_ELEMENTS, DRIFT_FOR_FEW, NOISE_FOR_FEW = 16, 8, 4
# A residual against zeros has no scale, so it drifts only above this share of its tolerance.
RESIDUAL_SHARE = 0.1
