"""Every tuned number that can change a cause or an offer, each with the case that needs it.

Time and memory budgets are settings, and numbers that only pick a line or a word stay where they are used. Each
`*_LIMITS` pair limits an error's RMS, then its worst element. Score any change as `docs/benchmarks.md` describes.
"""

# --- Tracing an operand by its values

# A match with part of a tensor counts if the odds of a coincidence are at most 1 in 2^this. Any one bfloat16 value
# occurs in any large tensor.
MIN_MATCH_BITS = 10
# Round values match a result only if this many are distinct. A literal `1.0` must not match a sum that came out as 1.
MIN_DISTINCT_ROUND_VALUES = 4
# The search for a view covers this many of the latest exported values, and tries this many partial matches. A ReLU's
# zeros match anywhere.
RECENT_EXPORTS, MAX_PARTIAL_MATCHES = 32, 400
# How many leading values are sampled to tell how varied an array is, and the steps that a slice may have, as in
# `x[::8]` and `x[::-1]`.
VARIETY_SAMPLE_SIZE, SLICE_STEPS = 256, (1, 2, 3, 4, 5, 6, 7, 8, 10, 16, -1)
# A bound's error metric is followed through this many calls, as from `assert_ratio` into `get_error_ratio`.
MAX_METRIC_CALL_DEPTH = 4
# A bound's value matches a statistic of a difference, such as its maximum, within this relative tolerance. In bfloat16
# the test's own arithmetic rounds too.
METRIC_MATCH_RTOL = 0.02
# A library's metric may report this many times the operands' greatest difference. A PSNR with a wrong peak gives more.
MAX_METRIC_OVERSTATEMENT = 4
# A loop iterates over tensors if it compares this many numbers from each. One loss per step is a separate result.
MIN_NUMBERS_PER_TENSOR = 2
# A tensor of up to this many elements, such as a 3×3 matrix, is a constant, whose dtype is a choice. Larger is data.
MAX_CONSTANT_ELEMENTS = 16
# If a side has no data, a shared table with this share of the result's elements counts as data: a `linspace` input.
TABLE_AS_DATA_SHARE = 1 / 4

# --- Stored values and Python numbers

# A literal with fewer digits could hide a real difference: `[1.1, 2.2]` for 1.11 times `[1, 2]`.
MIN_LITERAL_DIGITS = 3
# Stored values that all err to one side get no offer from this many values on, which chance gives 1 time in 16. Fewer
# do if their mean error is this many standard errors from zero: three values that a wrong factor moved.
ONE_SIDED_VALUES, ONE_SIDED_SIGMAS = 5, 3.0
# A number with up to the first count of digits is taken as exact, as `0.999` is. With up to the second, it is a
# typed-in approximation.
EXACT_LITERAL_DIGITS, MAX_LITERAL_DIGITS = 6, 12
# Multiples of this, such as 3 or 0.25, are exact: their last digit carries no uncertainty.
ROUND_VALUE_STEP = 1 / 16
# A scalar above this, or below its reciprocal, is a mask value or a guard against zero, so its rounding is ignored.
EXTREME_SCALAR = 1e30

# --- Whether the sides do the same mathematics

# The float64 results agree if their gap is up to the first multiple of the expected rounding error, and differ above
# the second. Dividing by `n - 1` instead of `n` lies in between.
AGREE_RATIO, DIFFER_RATIO = 0.05, 2.0
# They differ above this if both sides are traced from their inputs, so a bug below bfloat16's rounding is still found.
DIFFER_RATIO_IF_TRACED = 0.2
# At one element, the gap is inconclusive above this share of that element's rounding error. This catches a row of
# small values that is never written.
ELEMENT_AGREE_RATIO = 0.5
# One element's rounding error is estimated from few draws, so only this many times the estimate is surely not rounding.
ESTIMATE_SAFETY_FACTOR = 64.0
# Equal float64 results may differ by this many units of their last bit, as two orders of summation do.
LAST_BIT_UNITS = 8
# The last bits of a larger value excuse no other element's error. It may stand for infinity, as a mask of -1e4 does.
HUGE_VALUE = 1e3
# A value this many times the ordinary or the chosen ones is a mask, whose rounding must excuse nothing.
MASK_VALUE_RATIO = 100
# A side may be rounding on purpose if the float64 results are this many times further apart than the real ones, and
# have more than this many elements.
DELIBERATE_ROUNDING_RATIO, DELIBERATE_ROUNDING_ELEMENTS = 3, 16
# The sides run the same model if this share of their operators match. A 16-bit model has extra casts and branches.
SAME_MODEL_SHARE = 0.7
# An operator, a mask or a side matters if it causes this share of the failure. A ReLU's near ties flip harmlessly.
SIGNIFICANT_SHARE = 0.3
# The true result counts as zero if it is below this share of the error, as the sum of centred values is.
ZERO_RESULT_SHARE = 1e-3
# Rounding is the reference's if its error is this many times the other side's, as for a reference in float16.
REFERENCE_ERROR_RATIO = 2

# --- Whether rounding explains a result

# A side's error may be this many times the expected rounding error. A matmul sums its tiles in another order.
SIDE_ERROR_LIMITS = (3.5, 4.0)
# The same limits for one operator on its real inputs. They catch a backend whose matmul is 2% too large.
OP_ERROR_LIMITS = (2.5, 5.0)
# An operator with an error of more than this many ulps is not correctly rounded. A tie may go either way.
CORRECTLY_ROUNDED_ULPS = 0.51
# A coarse kernel is one that rounds its intermediate values to its operands' dtype. Below this many times its expected
# error it is inconclusive rather than broken, as a 16-bit interpolation is.
COARSE_INCONCLUSIVE_RATIO = 10
# A coarse kernel may move values by this many half ulps, as fused attention does its weights, in this many steps.
COARSE_HALF_ULPS, COARSE_STEPS = 2, 2.0
# Any other operator is inconclusive rather than broken up to this many times float32's allowance, as a fast `exp` is.
OP_INCONCLUSIVE_RATIO = 4
# An error is a wrong scale factor if one explains this share of it: a coarse kernel whose result is 1% too large.
WRONG_SCALE_SHARE = 0.8
# With fewer elements, an RMS or a fitted scale factor is too noisy to use, as for a batch of eight losses.
MIN_RMS_ELEMENTS = 32
# Errors over this many times the expected, at under this share of elements, may be near ties, as in a kernel's argmax.
TIE_ERROR_RATIO, TIE_SHARE = 2, 0.01
# A sum of n terms may lose sqrt(n) / divisor ulps. Kernels add in blocks, so n is capped at the second number.
SUM_ULPS_DIVISOR, MAX_SUM_TERMS = 8, 4096
# An interpolation loses one ulp per this many input pixels, since its weights come from rounded coordinates.
PIXELS_PER_ULP = 4
# A whole Triton or compiled kernel may lose this many ulps when it is the reference for an opaque one.
TRACED_KERNEL_ULPS = 4.0

# --- Ties

# For a tie, the ranked values must agree in float64 to this share of their rounding error. A bug far below the
# rounding still decides a near tie now and then.
TIE_AGREE_RATIO = 1e-3
# Of each ranked row, the values nearest to the chosen one are compared: at most this many in all, and between these
# counts for each row. A vocabulary may have 150,000.
MAX_RANKED_VALUES, RANKED_VALUES_PER_ROW = 1 << 19, (16, 2048)
# Values are compared before a softmax or a temperature if that brings the two sides this many times closer.
EARLIER_VALUES_RATIO = 2
# A stored token is a tie up to the first multiple of its gap's expected rounding error, and a fault above the second.
STORED_TIE_SIGMAS = (3.5, 7.0)
# Integers that were copied outside torch are traced by value only if this many in a row match. Tokens repeat.
MIN_MATCHING_INTEGERS = 3

# --- How many random draws estimate an error. Fewer elements need more draws, as a scalar loss does.

# For a side: pairs of (most elements, draws). A larger result gets the fewest draws. In a model with more than
# `LARGE_MODEL_WEIGHTS` weights, so does a result that only the last pair covers.
DRAWS_BY_SIZE, MIN_DRAWS = ((32, 16), (1024, 8), (1 << 17, 4)), 2
LARGE_MODEL_WEIGHTS = 1 << 23
# For an operator, a traced kernel and a side's inputs: the draws for up to this many elements, and then for more.
SMALL_RESULT_ELEMENTS = 256
OPERATOR_DRAWS, KERNEL_DRAWS, INPUT_DRAWS = (6, 2), (6, 3), (8, 2)

# --- Opaque kernels

# Above this many times the expected rounding error, the cause is `excess`. Between `SIDE_ERROR_LIMITS` and this it is
# inconclusive, as a fault of five rounding errors is.
EXCESS_ERROR_LIMITS = (4.5, 7.0)
# An error is inconclusive above this many times a tighter estimate, such as the error of PyTorch's own kernels. This
# catches a float32 row sum with an error of 1e-3.
UNUSUAL_ERROR_LIMITS = (4.5, 7.0)
# An element is an outlier above this many times its own plus the typical expected error, as one stale element is.
OUTLIER_RATIO = 16.0
# A typical kernel loses this share of what the worst order of summation would. A split-K matmul must still pass.
TYPICAL_KERNEL_SHARE = 0.6
# A result's scale may be off by this many half ulps, for a rounded `1 / sqrt(d)`, plus this many times the largest
# scale bias that stochastic rounding gives.
SCALE_BIAS_HALF_ULPS, SCALE_BIAS_RATIO = 1.5, 4
# A kernel may lose this many float32 ulps to cancellation that the reference doesn't have, as `1 + tanh(x)` does.
CANCELLATION_ULPS = 4
# An opaque side with this many times the other's bits serves as its own float64 result: numpy float64 against float32.
WIDE_SIDE_BITS_RATIO = 2
# TF32 explains an error that is at most this many times the emulated TF32 error, and that falls to this share once
# that is subtracted. A kernel may truncate operands that the reference doesn't have, such as attention's weights.
TF32_MAX_ERROR_RATIO, TF32_MAX_REMAINING_SHARE = 1.35, 0.95
# What remains shows a wrong scale factor if its scale bias exceeds this by this many standard errors.
TF32_MAX_SCALE_BIAS, TF32_SCALE_BIAS_SIGMAS = 2.0**-20, 8.0

# --- Instability: a formula's error as a multiple of the unavoidable error

# The limits with and without a 16-bit step. With one, a float16 sum of 64 rows has a ratio of 4, and one of 32 terms
# under 3. Without, a one-pass variance has hundreds, and a float32 noise schedule 20.
UNSTABLE_RATIO_16_BITS, UNSTABLE_RATIO = 3.0, 32.0
# The limit where a check with both `atol` and `rtol` gives weight to the small elements: `exp(x) - 1` near zero.
UNSTABLE_RATIO_SMALL_ELEMENTS = 100.0
# The limit where the inputs count as exact: sampling coordinates in float16, or a probability in a float16 buffer.
UNSTABLE_RATIO_EXACT_INPUTS = 6.0
# A round trip, which transforms an input and back, is called unstable only above this: an angle through `acos`.
UNSTABLE_RATIO_ROUND_TRIP = 1000.0
# The other side shows that a better formula exists if its error at the same precision is this many times smaller: an
# SVD instead of a Gram matrix.
BETTER_FORMULA_RATIO = 6.0
# A formula's emulated error is capped at this many times the real one. Fused code rounds less than its source says.
MAX_EMULATED_ERROR_RATIO = 2
# Steps are to blame if widening them leaves less than this share of the error, as for a sum's accumulator.
FIXED_ERROR_SHARE = 0.5
# An addition continues a running sum if it is within this many steps of the previous one, and this many additions make
# a loop, as in a residual stream.
MAX_LOOP_BODY_STEPS, MIN_LOOP_ADDITIONS = 5, 4
# The search for the previous addition follows at most this many paths, so that a wide `cat` is cheap.
MAX_LOOP_PATHS = 64
# From this many terms a sum is long, and float32 is the convention for it: 1,024 losses added one at a time.
LONG_SUM_TERMS = 16

# --- Steps that are too narrow

# 16-bit arithmetic inside a kernel is a likely mistake if the error is this many times the final rounding of a 16-bit
# result, or of a float32 one: a convolution that multiplies in float16.
NARROW_STEP_RATIO_16_BITS, NARROW_STEP_RATIO_32_BITS = 6.0, 100
# A quantizer wastes its range if its codes use less than this share of it, as with an int8 scale of 63.
MIN_QUANTIZER_RANGE_USED = 0.75
# Rounding to fewer steps than this gives a sign or a mask, and is not quantization.
MIN_QUANTIZER_STEPS = 3
# A cast to float8 is quantization if its values reach this share of the range. Unscaled weights underflow.
MIN_FLOAT8_RANGE_USED = 1 / 16

# --- The size of an offer

# A tolerance passes this many times the largest error seen, so that it holds on fresh inputs.
MARGIN = 1.5
# `rtol` is raised only where the error follows the magnitude, as for `exp`. It must be at most this, vary between
# inputs by at most this factor, allow at most this share of what an `atol` would, and rest on this many elements.
MAX_RTOL, MAX_RTOL_SPREAD, MAX_RTOL_TO_ATOL_SHARE, MIN_RTOL_ELEMENTS = 0.1, 3.0, 0.5, 16
# A tolerance above this share of the reference's RMS catches little, as for an ill-conditioned solve in 16 bits.
MAX_TOLERANCE_SHARE = 0.3
# An error that is not verified as rounding gets no candidate from this share of the values: a score of 0 instead of 1,
# or a halved result. An all-zero reference has no magnitude, so the second number is used: a residual of 1e-6 keeps
# its candidate.
NO_CANDIDATE_ERROR_SHARE, ZERO_REFERENCE_MAGNITUDE = 0.5, 1.0
# Where a language model's outliers would force an `atol` above `MAX_TOLERANCE_SHARE`, one of these rtols covers them.
# The last is for a step between float8 codes. They are tried once the error exceeds this share of the largest value.
MIXED_RTOLS, MIXED_RTOL_MIN_ERROR_SHARE = (0.02, 0.05, 0.1, 0.2), 1e-3
# A greatest relative error above this many times the typical one comes from cancellation, as in a matmul.
CANCELLATION_RATIO = 100
# Sizing gives at most 3 times the largest error, so a runner that proposes this many times is wrong.
OVERSIZED_RATIO = 10
# How many inputs to size on, how many to confirm on, and how many rounds of that. A bug may show on one input in ten.
SIZING_INPUTS, CONFIRMING_INPUTS, CONFIRMING_ROUNDS = 16, 8, 3
# Sizing stops early if the errors are steady over this many inputs and elements, as a 512×512 matmul's are. The last
# few of those inputs must leave the tolerance as it is, and so confirm it.
EARLY_STOP_INPUTS, EARLY_STOP_ELEMENTS, EARLY_STOP_CONFIRMING_INPUTS = 6, 250_000, 3
# Errors are steady if the tolerance is this many standard deviations above their mean, on a log scale. GPT-2's worst
# logit in bfloat16 varies by a fifth, and a tolerance from six inputs then fails about as seldom as one from sixteen.
EARLY_STOP_SIGMAS = 3.5
# Under `--seeds`, expected values depend on a test's seed if at least this many other inputs all fail, with this many
# times the error of its own.
PINNED_INPUTS, PINNED_ERROR_RATIO = 8, 10

# --- Between runs

# When a library autotunes and picks another kernel, the error stays within this factor, and the RMS within this share.
AUTOTUNE_ERROR_RATIO, AUTOTUNE_RMS_RTOL = 2.0, 1e-3
# A compiler fallback is the fix if it reduces the error by this factor. A different fusion changes it by less.
FALLBACK_ERROR_REDUCTION = 10.0
# An error has drifted above this many times the base's, as when an accumulator is narrowed.
DRIFT_RATIO = 3
# With fewer elements than this, as for a loss, one error is too noisy. Drift then takes these multiples of the base's
# error and of the dtype's noise threshold.
FEW_ELEMENTS, DRIFT_RATIO_FEW_ELEMENTS, NOISE_RATIO_FEW_ELEMENTS = 16, 8, 4
# A signed sum of n stored values shows a move if it changes by this many times sqrt(n) tolerances. Values that each
# moved by the whole tolerance, as on another machine, do that less than once in a million.
MOVED_SUM_SIGMAS = 6.0
# Two versions of the code give the same float64 result within this share of its norm: another order of summation.
SAME_FLOAT64_RTOL = 1e-11
# A constant or an opaque result that is rounded anew moves a result by up to this many units of its last bit, times the
# factor by which that result amplifies rounding: `exp2(x * 1.44269504)` for `exp(x)`.
ROUNDED_INPUT_UNITS = 4
# Opaque code may amplify another rounding of its inputs by 2 to this power, as a perplexity does that of a loss.
OPAQUE_AMPLIFICATION_BITS = 4
# A change lost precision if its error against float64 is this many times the base's, or for few elements the second.
LOST_PRECISION_RATIO, LOST_PRECISION_RATIO_FEW_ELEMENTS = 2.0, 6.0
# A residual compared with zeros has no magnitude, so it drifts only above this share of its tolerance.
RESIDUAL_DRIFT_SHARE = 0.1
