"""ONNX's node tests through the provider, wherever they pass on this ONNX Runtime's CPU.

python -m tests.ort.node_cases [PATTERN]
"""

import json
import logging
import re
import sys
import warnings
from collections import Counter

import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import fusion
from fusion.runtime.devices import open_device
from tests.devices import Logged
from tests.runtime.operators.test_onnx_nodes import read


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def as_python(given):
    kinds = {
        onnx.TensorProto: onnx.numpy_helper.to_array,
        onnx.SequenceProto: onnx.numpy_helper.to_list,
        onnx.OptionalProto: onnx.numpy_helper.to_optional,
    }
    return kinds.get(type(given), lambda each: each[...] if hasattr(each, "dtype") else each)(given)


def fault(case, model, data_sets, *, through_us):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if through_us:
        devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == fusion.ort.get_ep_name()]
        options.add_provider_for_devices(devices, {})
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        for inputs, outputs in data_sets:
            feed = dict(zip((each.name for each in model.graph.input), map(as_python, inputs), strict=True))
            expected = [*map(as_python, outputs)]
            Runner.assert_similar_outputs(expected, session.run(None, feed), case.rtol, case.atol)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return None


def main(pattern=""):
    onnxruntime.set_default_logger_severity(4)
    device, log = Logged(open_device("emulator")), Lines()
    logging.basicConfig(handlers=[log])
    fusion.ort.register(device)
    with warnings.catch_warnings(action="ignore"):
        cases = [each for each in load_model_tests(kind="node") if re.search(pattern, each.name)]
    counts, failures, remarks = Counter(launched=0), {}, {}
    for case in cases:
        model, data_sets = read(case)
        if fault(case, model, data_sets, through_us=False):
            continue
        device.launched.clear()
        log.lines.clear()
        if found := fault(case, model, data_sets, through_us=True):
            failures[case.name] = found
        counts.update(passed_on_the_cpu=1, launched=int(bool(device.launched)))
        if lines := [each for each in log.lines if re.search("without our kernels|had to run", each)]:
            remarks[case.name] = lines[0]
    print(
        json.dumps({"release": onnxruntime.__version__, **counts, "failures": failures, "remarks": remarks})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
