"""The runtimes that may execute a saved model, and which fused convolutions each accepts."""

from dataclasses import dataclass

from fusion.algebra.problems import ConvProblem
from fusion.errors import UsageError


@dataclass(frozen=True)
class Runtime:
    name: str
    title: str
    """As it stands in a sentence."""
    providers: tuple[str, ...]
    """Whose kernels it can call for a fused node: `hip`, `miopen`. With none, it loads no fused node."""
    layouts: tuple[str, ...] = ()
    """In which it calls MIOpen, best first."""
    activations: tuple[str | None, ...] | None = None
    """Those with which it loads a FusedConv; None for all."""
    runs_own_nodes: bool = False
    """Whether a node of the domain `fusion` is one kernel to it, and not just a function to inline."""
    fuses_z: bool = False
    advice: str | None = None
    """What its users must do for our decisions to hold."""

    def load_failure(self, problem: ConvProblem) -> str | None:
        """Why a model with `problem` as a FusedConv node does not load; None if it does."""
        activation = problem.epilogue.activation
        if not self.providers:
            return f"{self.title} loads no fused convolution"
        if self.activations is not None and activation not in self.activations:
            allowed = " or ".join(map(str, self.activations))
            return f"{self.title} loads a FusedConv only with {allowed}, not with {activation or 'none'}"
        return None

    def refusal(self, problem: ConvProblem) -> str | None:
        """Why it would not hand `problem` to one kernel, even if there is one; None if it would."""
        epilogue = problem.epilogue
        if failure := self.load_failure(problem):
            return failure
        if epilogue.z and not self.fuses_z:
            return f"{self.title} passes Z to MIOpen as a second bias, so it runs as separate kernels"
        if (epilogue.scale or epilogue.shift or epilogue.residual) and not self.runs_own_nodes:
            return f"{self.title} runs whatever follows the activation as separate kernels"
        return None


RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        Runtime(
            "fusion",
            "the fusion runtime",
            providers=("hip", "miopen"),
            layouts=("NHWC", "NCHW"),
            runs_own_nodes=True,
            fuses_z=True,
        ),
        Runtime(
            "ort-rocm",
            "ONNX Runtime's ROCm provider",
            providers=("miopen",),
            layouts=("NCHW",),
            activations=("Relu",),
            advice="load it with ORT_ENABLE_BASIC: higher levels fuse every Conv+Relu, kernel or not",
        ),
        Runtime("migraphx", "MIGraphX", providers=()),
    )
}


def find_runtime(name: str) -> Runtime:
    if name not in RUNTIMES:
        raise UsageError(f"unknown runtime {name!r}; expected one of {', '.join(RUNTIMES)}")
    return RUNTIMES[name]
