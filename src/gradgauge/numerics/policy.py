"""Every constant that decides a verdict on numbers, with its reason.

"A rounding" below means the typical error of rounding one number: the root mean square of the
difference between a value and its nearest neighbour in the dtype. A "narrow" dtype is float16,
bfloat16 or a float8, and a "wide" one is float32 or float64.

Each constant is pinned by a case whose verdict changes when it is loosened twofold. The judge's are
in `tests/numerics/test_policy.py`, and the others among the tests of what they limit.
"""

# What counts as a check

# A result that is off by this share is wrong in any dtype. A check that would pass it says nothing.
PLAINLY_WRONG = 0.25
# The chance that one statistical test fails right code. A run has about a thousand tests. The
# limits on the worst element, on the bias and on a sampler's draws all follow from this rate.
FALSE_ALARM_RATE = 1e-7
# The noise is estimated from about sixteen runs, so its quantiles lie further out than a normal
# distribution's. This is about the ratio between Student's t and the normal one there.
ESTIMATION_MARGIN = 1.3
# An audit that has checked less than this share of the arithmetic in products is no pass.
LEAST_COVERAGE = 0.9

# The least noise

# Library functions in a wide dtype are good to a few last places and not to half of one, and right
# code chains them in many ways. Every result may be off by this many roundings.
WIDE_ROUNDINGS = 16

# The norm

# Right code may round four times as often as the trusted formula, which doubles the noise.
NORM_LIMIT = 2
# The norm of few independent errors is a matter of luck. With n of them, the limit grows by this
# over the square root of n.
NORM_LUCK = 3

# The worst element

# Where terms cancel, an element has the error of its terms, and another formula has other terms.
# Any element may be off by this many roundings of the larger of itself and a typical element.
ELEMENT_ROUNDINGS = 20
# If all but this share of a narrow result is correctly rounded, it was computed in a wider dtype
# and rounded once. A second rounding moves a quarter of the elements that it reaches, and it may
# reach only some of them.
MISROUNDED_SHARE = 0.03
# Fewer different values cannot show that, since two roundings could be lucky in all of them.
FEWEST_TO_SHOW_ONE_ROUNDING = 256
# The other elements of such a result may be off by what two roundings can do, in last places...
ROUNDED_ONCE_ULPS = 1.5
# ...unless they are ill-conditioned, with more noise than this many roundings.
WELL_CONDITIONED = 8

# The bias

# A narrow dtype has few different mantissas, so the roundings of an elementwise function do not
# average out altogether. A bias of this share of one rounding always passes.
BIAS_ROUNDINGS = 1 / 8
# In a wide dtype an update's gain may be off by this much. It is what holding a decay rate of
# 0.999 in float32 does to one minus that rate.
UPDATE_GAIN = 2e-5

# The noise of a run

# Each operation in a wide dtype counts as this many roundings, for the reason given above.
WIDE_OPERATION_ROUNDINGS = 4
# Additions in a longer chain than this are a sum, whose accumulator must be float32 or wider.
LONGEST_NARROW_SUM = 4
# Where the trusted code takes care to widen its dtype, narrow intermediate results may cause only
# this many times the error that the rounding of the inputs and of the result does.
NARROW_INTERMEDIATES = 3
# Float16 holds a number below 6e-5 with fewer digits. That counts as rounding up to this share,
# which is half of its digits, and beyond that as underflow. An eps of 1e-6 is 1.3% off in it.
SUBNORMAL_ERROR = 2**-5.5
# Equal terms all round the same way, so the error of their sum grows in proportion to its length.
# Kernels split a sum that is longer than this.
LONGEST_RUNNING_SUM = 2**15
# Runs that look for kinks and jumps have this many times the noise, so that they reach every kink
# that real rounding can reach.
JUMP_REACH = 8

# Derivatives by differences

# The share by which a backward pass may differ from differences of its forward pass in float64. It
# leaves room for a derivative whose constants have four digits, as in GELU's usual kernels.
DERIVATIVE_SHARE = 1e-4
# The same, for a forward pass that leaves torch and computes in float32.
DERIVATIVE_SHARE_IN_FLOAT32 = 1e-2
# In a narrow dtype the step is only a few last places, so the share is this many roundings.
DERIVATIVE_ROUNDINGS_IF_NARROW = 20

# Optimizers

# Measuring the noise of a run of this many steps would take minutes.
LONG_RUN = 1000
# Such a run, or a step that iterates until it is content, may end this share of the distance
# travelled away from the oracle.
MOST_DRIFT = 0.01
# Stochastic rounding must keep updates that are smaller than a weight's last place. It may drift by
# this share of the update, and lose that share. The second is larger, because a state in a half
# type changes the size of a step by a few percent.
STOCHASTIC_DRIFT = 0.05
STOCHASTIC_LOSS = 0.15
# In training, an optimizer may fall short by this share of the oracle's progress in the logarithm
# of the loss. A state in a half type costs a right optimizer some of it.
TRAINING_SHORTFALL = 0.1
# A tensor of this many elements must follow its gradient. A smaller one may rightly stay, as a
# scalar does whose gradient is centred.
FEWEST_THAT_MUST_MOVE = 16
# An optimizer may gather statistics before it moves, but it must have moved after this many steps.
LONGEST_WAIT = 20

# Two versions

# Another seed moves a result by a distance that is itself a matter of chance. Two versions may be
# this many times as far apart as the furthest of a few other seeds takes the base.
TIMES_ANOTHER_SEED = 4
# A kernel that has no float64 form hides its roundings, so they cannot be measured. Its results may
# change by this share of their norm, which is about half of float32's digits.
UNMEASURED_CHANGE = 1e-4
# Mending a fault moves a result by about its error, and two right versions are about the sum of
# their errors apart. Those errors come from other runs, so they count this many times.
TIMES_THE_KNOWN_ERROR = 2

# Two training runs

# A gradient of the float64 twin that is below this share of the model's largest is only rounding.
# That is some ten thousand roundings of float64, and far below one of float32.
ZERO_IN_FLOAT64 = 1e-12
# One difference is nothing beside another if it is this many times smaller. Twins that agree so far
# within float32's rounding are exact, and a difference that has shrunk so far has gone.
NEGLIGIBLE = 1000

# Declared bounds

# A variant may have this many times the error of the variant that a routine names in `bound_from`.
TIMES_THE_BASELINE = 4
