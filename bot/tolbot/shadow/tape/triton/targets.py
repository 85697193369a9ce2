"""What a launch's chip and Triton back end do with `tl.dot`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_AMPERE, _HOPPER = 80, 90
# The tile of Hopper's fp8 matrix instruction, and the warps that run it together.
_WGMMA_ROWS, WGMMA_DEPTH, _WARP_GROUP = 64, 32, 4


class Target(NamedTuple):
    """The facts that decide a product's precision. The defaults are for an unknown chip.

    That one is allowed only what the kernel's source asks for by name.
    """

    # Whether `tl.dot` asks for TF32 when the source doesn't say, and whether the chip then uses it.
    prefers_tf32: bool = False
    has_tf32: bool = True
    # `TRITON_F32_DEFAULT`, which overrides the preference.
    f32_default: str | None = None
    # Whether fp8 products can run on `wgmma`, and the back end's default for `max_num_imprecise_acc`.
    has_wgmma: bool = False
    max_num_imprecise_acc: int = 0

    def default_precision(self, allow_tf32: bool | None) -> str:
        """Returns the `input_precision` of a `tl.dot` that names none."""
        wants_tf32 = self.prefers_tf32 if allow_tf32 is None else allow_tf32
        return self.f32_default or ("tf32" if wants_tf32 else "ieee")

    def sums_fp8_imprecisely(self, shape: Sequence[int], max_num_imprecise_acc: int) -> bool:
        """Returns whether an fp8 product with a left operand of this shape is compiled to `wgmma`.

        On Hopper any other is promoted to float16 and summed in float32.
        """
        fits = len(shape) == 2 and shape[0] >= _WGMMA_ROWS and shape[1] >= WGMMA_DEPTH
        return self.has_wgmma and fits and max_num_imprecise_acc >= WGMMA_DEPTH


# The interpreter multiplies in numpy, whatever precision is asked for.
INTERPRETER = Target(has_tf32=False)


def current_target(options: Mapping[str, Any]) -> Target:
    """Asks Triton's active driver and back end. `options` are the launch's keyword arguments, such as `num_warps`."""
    from triton import knobs
    from triton.compiler import make_backend
    from triton.runtime import driver

    try:
        chip = driver.active.get_current_target()
        parsed = make_backend(chip).parse_options(dict(options))
    except Exception:  # There is no driver, or Triton will report the options itself.
        return Target(f32_default=knobs.language.fp32_default)
    capability = chip.arch if chip.backend == "cuda" else None
    # NVIDIA's back end accepts TF32 on any chip, and older ones ignore it. AMD's accepts it only where it exists.
    accepts_tf32 = "tf32" in parsed.allowed_dot_input_precisions
    return Target(
        prefers_tf32=accepts_tf32,
        has_tf32=accepts_tf32 and (capability is None or capability >= _AMPERE),
        f32_default=knobs.language.fp32_default,
        has_wgmma=capability == _HOPPER and parsed.num_warps % _WARP_GROUP == 0,
        max_num_imprecise_acc=parsed.max_num_imprecise_acc_default,
    )
