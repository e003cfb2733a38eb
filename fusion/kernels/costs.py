"""What a launch is expected to take on any chip, in cycles, with what it costs to start one."""

from types import ModuleType

from fusion.kernels import amd_costs, nvidia_costs
from fusion.kernels.work import BlockWork, DepthwiseWork, GemmWork
from fusion.targets import Target


def gemm_cycles(work: GemmWork, target: Target) -> float:
    return float(_model(target).gemm_cycles(work, target))


def depthwise_cycles(work: DepthwiseWork, target: Target) -> float:
    return float(_model(target).depthwise_cycles(work, target))


def block_cycles(work: BlockWork, target: Target) -> float:
    return float(_model(target).block_cycles(work, target))


def streaming_cycles(nbytes: int, target: Target) -> float:
    """Of a launch that does little but read and write so many bytes."""
    return float(_model(target).streaming_cycles(nbytes, target))


def _model(target: Target) -> ModuleType:
    return amd_costs if target.is_amd else nvidia_costs
