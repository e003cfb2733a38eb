"""Times whole models on our runtime beside PyTorch with cuDNN, in one run on one NVIDIA GPU.

    python benchmarks/models.py [MODEL...] [--types TYPE...] [--json OUT.json] [--steps] [--no-peer] [--tune]

Each case is a process, so that they export and compile in parallel; they time one after another.
It needs torch, torchvision, timm, transformers, onnxruntime and the `cuda` extra.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import seeded_transformers
from reference import TOLERANCES, on_onnxruntime, relative_error

CONVNETS = ("resnet50", "mobilenet_v2", "efficientnet_b0", "resnext50_32x4d", "resnetv2_50")
TRANSFORMERS = ("clip_vit_b32", "dinov2_small", "minilm")
REPEATS = 100
PATIENCE_SECONDS = 900


def time_ours(sessions, feed, expected, by_step):
    import torch_peer

    from fusion.tools.benchmark import benchmark

    results = {}
    for name, open_session in sessions.items():
        with contextlib.closing(open_session()) as session:
            (actual,) = session.run(None, feed)
            torch_peer.start_afresh()
            results[name] = dataclasses.asdict(
                benchmark(session, feed, REPEATS, by_step=by_step and name != "unfused")
            ) | {
                "error": relative_error(actual, expected),
                "cpu_nodes": session.stats.cpu_nodes,
            }
    return results


def convnet(name, dtype, batch):
    """The net, its ONNX model in float32 and in `dtype`, and an input."""
    import seeded_models

    net, side = seeded_models.seeded(name), seeded_models.SIZE
    model = seeded_models.exported(net, batch)
    x = np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)
    return net, model, in_half_precision(model) if dtype == "float16" else model, x


def transformer(name, dtype, batch):
    import torch

    import fusion

    net, x = seeded_transformers.seeded(name), seeded_transformers.example(name, batch)
    original = seeded_transformers.exported(net, x, torch.float32)
    if x.is_floating_point():
        return net, original, seeded_transformers.exported(net, x, getattr(torch, dtype)), x.numpy()
    # Traced in float16, these add a float32 mask to their scores, which no runtime loads.
    return net, original, fusion.optimize(original, target="sm_90", fp16=dtype == "float16").model, x.numpy()


def cases_of(name, types):
    """Transformers are timed as they are served, in float16."""
    if name in seeded_transformers.ARCHITECTURES:
        batches = (1, seeded_transformers.ARCHITECTURES[name].large_batch)
        return [(name, "float16", batch) for batch in batches if "float16" in types]
    return list(itertools.product([name], types, (1, 32)))


def run_case(name, dtype, batch, options, all_ready, gpu):
    import torch
    import torch_peer

    import fusion

    torch.set_num_threads(2)
    is_transformer = name in seeded_transformers.ARCHITECTURES
    net, original, model, x = (transformer if is_transformer else convnet)(name, dtype, batch)
    (expected,) = on_onnxruntime(original, {"input": x})
    x = x.astype(dtype) if x.dtype.kind == "f" else x
    sessions = {"default": lambda: fusion.InferenceSession(model, "cuda")}
    if not is_transformer:
        sessions["unfused"] = lambda: fusion.InferenceSession(
            fusion.unfuse(model), "cuda", skip=["fuse-convs", "fuse-at-load"]
        )
    for each in sessions.values():
        each().close()  # fills the cache of code objects
    if options.tune:
        sessions["tuned"] = lambda: fusion.InferenceSession(model, "cuda", tune=True)

    with contextlib.ExitStack() as held, torch.no_grad():

        @functools.cache
        def take_turn():
            all_ready.wait(PATIENCE_SECONDS)
            held.enter_context(gpu)

        calls = {}
        if not options.no_peer:
            on_gpu = torch.from_numpy(x).cuda()
            precision = getattr(torch, dtype)
            calls = (torch_peer.eager if is_transformer else torch_peer.set_ups)(net, on_gpu, precision)
            calls["torch.compile"] = torch_peer.compiled(net, on_gpu, precision, take_turn)
        take_turn()
        peer = {label: torch_peer.replay_ms(call, REPEATS) for label, call in calls.items()}
        ours = time_ours(sessions, {"input": x}, expected, options.steps)
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return {"model": name, "dtype": dtype, "batch": batch, "versions": versions, "peer": peer, "ours": ours}


def in_half_precision(model):
    """As PyTorch's `.half()` leaves it: fp16 throughout, input and output included."""
    import onnx
    from onnx import TensorProto, numpy_helper

    proto = onnx.load_from_string(model)
    graph = proto.graph
    constants = (
        attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")
    )
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    del graph.value_info[:]
    return proto.SerializeToString()


def guarded(all_ready, gpu, case):
    try:
        return run_case(*case, all_ready, gpu)
    except BaseException:
        if not all_ready.broken:  # The others only follow, and PyTorch's errors cannot be pickled.
            traceback.print_exc()
        all_ready.abort()
        raise RuntimeError(f"{case} was not timed") from None


def report(results):
    print(f"{results[0]['ours']['default']['device']}; {results[0]['versions']}. Milliseconds per batch.")
    for dtype in TOLERANCES:
        of_type = [each for each in results if each["dtype"] == dtype]
        convnets = [each for each in of_type if "unfused" in each["ours"]]
        groups = [each for each in (convnets, [it for it in of_type if it not in convnets]) if each]
        for group in groups:
            table(group, {each.capitalize(): each for each in group[0]["ours"] if each != "default"})
        if len(groups) > 1 and results[0]["peer"]:
            ratios = (each["ours"]["default"]["device_ms"] / min(each["peer"].values()) for each in of_type)
            print(f"\nOver both tables: {statistics.geometric_mean(ratios):.2f}")


def table(results, others):
    columns = ["Batch", "Peer", "Ours", "Ratio", *others, "NumPy to NumPy", "Error"]
    print(f"\n| Model | Type | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    ratios = []
    for result in results:
        ours, peer, ratio = result["ours"], "-", "-"
        if result["peer"]:
            label, peer_ms = min(result["peer"].items(), key=lambda item: item[1])
            ratios.append(ours["default"]["device_ms"] / peer_ms)
            peer, ratio = f"{peer_ms:.3f} ({label})", f"{ratios[-1]:.2f}"
        own, *rest = (f"{ours[each]['device_ms']:.3f}" for each in ("default", *others.values()))
        cells = [result["model"], result["dtype"], result["batch"], peer, own, ratio, *rest]
        cells += [f"{ours['default']['numpy_ms']:.2f}", f"{max(each['error'] for each in ours.values()):.0e}"]
        print(f"| {' | '.join(map(str, cells))} |")
    if ratios:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models",
        nargs="*",
        default=CONVNETS + TRANSFORMERS,
        help="torchvision's, timm's, or those of seeded_transformers.py",
    )
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--steps", action="store_true", help="time each launch too, for the JSON")
    parser.add_argument("--types", nargs="+", choices=TOLERANCES, default=[*TOLERANCES])
    parser.add_argument("--tune", action="store_true", help="add a column of tuned times")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    cases = [(*case, arguments) for name in arguments.models for case in cases_of(name, arguments.types)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        results = list(
            pool.map(functools.partial(guarded, manager.Barrier(len(cases)), manager.Lock()), cases)
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    report(results)
    for result in results:
        if any(
            not each["error"] <= TOLERANCES[result["dtype"]] or each["cpu_nodes"]
            for each in result["ours"].values()
        ):
            sys.exit(f"{result['model']} in {result['dtype']} is out of tolerance, or not all on the GPU")


if __name__ == "__main__":
    main()
