"""The environment variables that must be set before torch starts."""

from collections.abc import Mapping

from tolbot.model.device_specs import CPU, CUDA, DEVICES
from tolbot.model.entries import Mode


def environment(device: str, mode: Mode, seed: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to set on top of `inherited`. A value that already gives repeatable runs is kept."""
    variables = {"TORCHINDUCTOR_DETERMINISTIC": "1"}
    if not inherited.get("PYTHONHASHSEED", "").isdigit():
        variables["PYTHONHASHSEED"] = str(seed % 2**32)
    if "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE" in inherited:
        variables["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"
    for spec in DEVICES.values():
        if device in ("auto", spec.name):
            variables |= {name: good[0] for name, good in spec.environment.items() if inherited.get(name) not in good}
        elif device == CPU.name:
            variables |= dict.fromkeys(spec.visibility, "")
    # NVIDIA defines only 0, which forbids TF32. It is not set unasked, because a test may turn TF32 on for itself.
    if device in ("auto", CUDA.name) and mode == "strict" and "NVIDIA_TF32_OVERRIDE" in inherited:
        variables["NVIDIA_TF32_OVERRIDE"] = "0"
    return variables
