"""The peer of our runtime: PyTorch on cuDNN, in each set-up that can be its fastest.

All have BatchNormalization folded, cudnn.benchmark on, TF32 off, inputs on the GPU and graph replay.
"""

import copy
import statistics

import torch
import torch._inductor.compile_fx
import torch._inductor.config
import torchvision
from cuda.bindings import driver
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import fuse_conv_bn_eval

torch._inductor.config.freezing = True
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False


def compiled(net, x, dtype, before_first_run):
    """torch.compile of `net`, run once. That run picks its kernels by timing, so it needs an idle GPU."""

    def backend(graph, example_inputs):
        artifact = torch._inductor.compile_fx.compile_fx(graph, example_inputs)
        before_first_run()
        return artifact

    laid = _laid_out(x)
    function = torch.compile(_on_gpu(net, dtype), backend=backend, dynamic=False, fullgraph=True)
    function(laid)
    return lambda: function(laid)


def eager(net, x, dtype):
    """The call of a transformer, whose attention is PyTorch's own choice among its fused kernels."""
    laid, on_gpu = _laid_out(x), _on_gpu(net, dtype)
    return {"eager": lambda: on_gpu(laid)}


def set_ups(net, x, dtype):
    """The calls of a convnet, by name, apart from the compiled one."""
    laid, folded = _laid_out(x), fuse(net)
    nhwc, nchw = _on_gpu(folded, dtype), _on_gpu(folded, dtype, torch.contiguous_format)
    calls = {"eager NHWC": lambda: nhwc(laid), "eager NCHW": lambda: nchw(x)}
    if isinstance(net, torchvision.models.ResNet):
        fused = _FusedResNet(net, dtype)
        calls["cuDNN fused"] = lambda: fused(laid)
    return calls


def start_afresh():
    """Some of cuDNN's kernels leave each later launch 0.3 microseconds slower, whoever's it is.

    That lasts until another context has had the GPU, so this comes before every timing.
    """
    torch.cuda.synchronize()
    _, own = driver.cuCtxGetCurrent()
    _, device = driver.cuCtxGetDevice()
    status, other = driver.cuCtxCreate(None, 0, device)
    assert status == driver.CUresult.CUDA_SUCCESS, status
    driver.cuCtxDestroy(other)
    driver.cuCtxSetCurrent(own)


def replay_ms(call, repeats):
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    start_afresh()
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def once():
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop)

    return statistics.median([once() for _ in range(repeats + repeats // 10)][-repeats:])


def _laid_out(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _on_gpu(module, dtype, layout=torch.channels_last):
    return copy.deepcopy(module).to("cuda", dtype, memory_format=layout)


class _FusedResNet:
    """ResNet on cuDNN's own calls for convolution + add + Relu."""

    def __init__(self, net, dtype):
        def folded(conv, norm):
            return _on_gpu(fuse_conv_bn_eval(conv, norm), dtype)

        self.pool, self.stem, self.head = net.maxpool, folded(net.conv1, net.bn1), _on_gpu(net.fc, dtype)
        self.blocks = []
        for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
            depths = [depth for depth in (1, 2, 3) if hasattr(block, f"conv{depth}")]
            convs = [folded(getattr(block, f"conv{depth}"), getattr(block, f"bn{depth}")) for depth in depths]
            self.blocks.append((convs, block.downsample and folded(*block.downsample)))

    def __call__(self, x):
        x = self.pool(self._conv_relu(self.stem, x))
        for (*inner, last), shortcut in self.blocks:
            z = shortcut(x) if shortcut else x
            for conv in inner:
                x = self._conv_relu(conv, x)
            x = self._conv_relu(last, x, z)
        return self.head(x.mean((2, 3)))

    @staticmethod
    def _conv_relu(conv, x, z=None):
        window = (conv.stride, conv.padding, conv.dilation, conv.groups)
        if z is None:
            return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *window)
        return torch.cudnn_convolution_add_relu(x, conv.weight, z, 1.0, conv.bias, *window)
