"""Times whole models on our runtime beside PyTorch with cuDNN, in one run on one NVIDIA GPU.

    python benchmarks/models.py [MODEL...] [--json OUT.json] [--no-peer]

Each case is a process, so that they export and compile in parallel; they time one after another.
It needs torch, torchvision, onnxruntime and the `cuda` extra.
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
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from reference import TOLERANCES, on_onnxruntime, relative_error

MODELS = ("resnet50", "mobilenet_v2", "efficientnet_b0")
REPEATS = 100
PATIENCE_SECONDS = 900


def time_ours(sessions, feed, expected):
    from fusion.tools.benchmark import benchmark

    results = {}
    for name, open_session in sessions.items():
        with contextlib.closing(open_session()) as session:
            (actual,) = session.run(None, feed)
            results[name] = dataclasses.asdict(benchmark(session, feed, REPEATS, by_step=name == "tuned")) | {
                "error": relative_error(actual, expected),
                "cpu_nodes": session.stats.cpu_nodes,
            }
    return results


def run_case(name, dtype, batch, with_peer, all_ready, gpu):
    import seeded_models
    import torch
    import torch_peer

    import fusion

    torch.set_num_threads(2)
    net = seeded_models.seeded(name)
    model = seeded_models.exported(net, batch)
    x = np.random.default_rng(0).standard_normal(
        (batch, 3, seeded_models.SIZE, seeded_models.SIZE), np.float32
    )
    (expected,) = on_onnxruntime(model, {"input": x})
    if dtype == "float16":
        model = in_half_precision(model)
    x = x.astype(dtype)
    sessions = {
        "default": lambda: fusion.InferenceSession(model, "cuda"),
        "unfused": lambda: fusion.InferenceSession(fusion.unfuse(model), "cuda", skip=["fuse-convs"]),
        "tuned": lambda: fusion.InferenceSession(model, "cuda", tune=True),
    }
    for each in ("default", "unfused"):
        sessions[each]().close()  # fills the cache of code objects

    with contextlib.ExitStack() as held, torch.no_grad():

        @functools.cache
        def take_turn():
            all_ready.wait(PATIENCE_SECONDS)
            held.enter_context(gpu)

        calls = {}
        if with_peer:
            on_gpu = torch.from_numpy(x).cuda()
            calls = torch_peer.set_ups(net, on_gpu)
            if dtype == "float16":
                calls["torch.compile"] = torch_peer.compiled(net, on_gpu, take_turn)
        take_turn()
        peer = {label: torch_peer.replay_ms(call, REPEATS) for label, call in calls.items()}
        ours = time_ours(sessions, {"input": x}, expected)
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
        all_ready.abort()
        raise


def report(results):
    print(f"{results[0]['ours']['tuned']['device']}; {results[0]['versions']}. Milliseconds per batch.\n")
    print("| Model | Type | Batch | Peer | Ours | Ratio | Untuned | Unfused | NumPy to NumPy | Error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for result in results:
        ours, peer = result["ours"], "-"
        tuned, ratio = ours["tuned"], "-"
        if result["peer"]:
            label, peer_ms = min(result["peer"].items(), key=lambda item: item[1])
            ratios.append(tuned["device_ms"] / peer_ms)
            peer, ratio = f"{peer_ms:.3f} ({label})", f"{ratios[-1]:.2f}"
        print(
            f"| {result['model']} | {result['dtype']} | {result['batch']} | {peer} | "
            f"{tuned['device_ms']:.3f} | {ratio} | {ours['default']['device_ms']:.3f} "
            f"| {ours['unfused']['device_ms']:.3f} | {tuned['numpy_ms']:.2f} "
            f"| {max(each['error'] for each in ours.values()):.0e} |"
        )
    if ratios:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="names of torchvision's")
    parser.add_argument("--json", type=Path, help="where to write every figure, each launch's included")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    cases = list(itertools.product(arguments.models, TOLERANCES, (1, 32), [not arguments.no_peer]))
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
