"""Run with a copy of the package that has the toy kind. It saves the toy's model in the current folder."""

import json

import onnx

import fusion
from fusion.fusions.registry import FUSIONS
from tests.fused_models import fuse
from tests.fusions.contract import assert_contract, parse

OPTIONS = ("--target", "gfx1102", "--kernels", "hip")
[example] = FUSIONS["toy"].examples
assert_contract("toy", example, "float32")

onnx.save(parse(example)[0], "plain.onnx")
printed = fuse("plain.onnx", "-o", "toy.onnx", "--explain", *OPTIONS).stdout
assert "1 of 1  toy" in printed and "kernel     ours: toy" in printed, printed
saved = onnx.load("toy.onnx")
assert {each.domain: each.version for each in saved.opset_import}["fusion"] == 3
assert fusion.optimize(saved, target="gfx1102", kernels="hip").model == saved

[fine] = json.loads(fuse("check", "toy.onnx", "--json", *OPTIONS).stdout)["files"][0]["fine"]
assert fine["cause"] == "it runs on our toy"
[finding] = fusion.check(saved, runtime="migraphx").findings
assert finding.verdict == "will-not-load"
assert "Unfused 1 node" in fuse("unfuse", "toy.onnx", "-o", "again.onnx").stdout

# Under another runtime it is left alone, and a file without it stays in version 1.
assert not fusion.optimize("plain.onnx", runtime="migraphx").model.functions
conv = fusion.optimize(parse(FUSIONS["conv"].examples[1])[0], target="gfx1102", kernels="hip").model
assert {each.domain: each.version for each in conv.opset_import}["fusion"] == 1
