from torch_npu import npu

_SOC_VERSIONS = {"Ascend910B": 104, "Ascend310P3": 202, "Ascend910B1": 220, "Ascend910B3": 223, "Ascend950PR": 260}


def get_soc_version() -> int:
    npu.init()
    return _SOC_VERSIONS[npu.soc]
