"""Fixed facts about each kind of device, which need no torch. `devices/` has the classes that query a device."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple


class DeviceSpec(NamedTuple):
    # As `torch.device.type`, `--device` and entries spell it.
    name: str
    # Where `aten::allclose` is hooked for this device.
    dispatch_key: str
    has_float64: bool
    # The format to which it may truncate the float32 operands of matmuls and convolutions.
    reduced_format: str
    # A regular expression. A target whose name starts with a match implies this device.
    target_names: str
    # Variables for deterministic runs, each with its accepted values. The first is set if none is inherited.
    environment: Mapping[str, tuple[str, ...]] = {}
    # Variables that hide the device when they are empty.
    visibility: tuple[str, ...] = ()
    # The field of a results file's machine that holds its toolkit's version, if it has one.
    toolkit: str | None = None
    # What a user can do when the driver's version cannot be read.
    driver_remedy: str = ""
    # The flags that allow the reduced format in matmuls, and in convolutions.
    reduced_flags: tuple[str, str] = ("torch.backends.cuda.matmul.allow_tf32", "torch.backends.cudnn.allow_tf32")
    # Whether matrix-vector multiplications use the reduced format too.
    reduces_vectors: bool = False


CPU = DeviceSpec("cpu", "CPU", has_float64=True, reduced_format="TF32", target_names="cpu")
CUDA = DeviceSpec(
    "cuda",
    "CUDA",
    has_float64=True,
    reduced_format="TF32",
    # Chips are listed, since Intel's have names of the same form, such as b580 and a770.
    target_names=(
        r"cuda|gpu|nvidia|rtx|rocm|(a(2|10|16|30|40|[1458]00|[12456]000|[45]500)|b[123]00|g[abhv](10|[123]0[0-9])"
        r"|h(20|[128]00)|l(2|4|20|40)|t(4|[14]0|[456]00|550)|v100|mi[0-9]{2,3})(?![0-9])"
    ),
    # The two settings under which cuBLAS is deterministic. The first is faster, the second takes less memory.
    environment={"CUBLAS_WORKSPACE_CONFIG": (":4096:8", ":16:8")},
    visibility=("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    toolkit="cuda",
    driver_remedy="Put nvidia-smi on PATH",
)
NPU = DeviceSpec(
    "npu",
    "PrivateUse1",
    has_float64=False,  # A cast to float64 gives float32.
    reduced_format="HF32",
    target_names="ascend|npu|atlas",
    environment={
        "HCCL_DETERMINISTIC": ("true",),
        "LCCL_DETERMINISTIC": ("1",),
        "CLOSE_MATMUL_K_SHIFT": ("1",),
        "ATB_LLM_LCOC_ENABLE": ("0",),
        "ATB_MATMUL_SHUFFLE_K_ENABLE": ("0",),
    },
    visibility=("ASCEND_RT_VISIBLE_DEVICES",),
    toolkit="cann",
    driver_remedy="Mount the driver's version.info",
    reduced_flags=("torch.npu.matmul.allow_hf32", "torch.npu.conv.allow_hf32"),
    reduces_vectors=True,
)

# `auto` takes the first that is present.
DEVICES = {spec.name: spec for spec in (CUDA, NPU, CPU)}
TOOLKITS = tuple(spec.toolkit for spec in DEVICES.values() if spec.toolkit)

if TYPE_CHECKING:
    DeviceName = str
else:
    DeviceName = Literal["auto", *sorted(DEVICES)]


def has_float64(device: str) -> bool:
    """Returns whether the device computes in float64. It is False for an unknown device, such as MPS."""
    return device in DEVICES and DEVICES[device].has_float64
