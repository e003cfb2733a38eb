"""What a launch is expected to take on any chip, with what it costs to start one."""

from fusion.kernels import amd_costs, nvidia_costs
from fusion.kernels.work import Work
from fusion.targets import Target


def cycles(work: Work, target: Target) -> float:
    return amd_costs.cycles(work, target) if target.is_amd else nvidia_costs.cycles(work, target)
