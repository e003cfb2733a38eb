"""Imports go down only. docs/architecture.md has the picture."""

import ast

from tests.support import REPOSITORY

LAYERS = (
    "__init__",
    "commands",
    "api ort tools",
    "runtime verify",
    "pipeline",
    "passes",
    "capability",
    "fusions miopen files",
    "kernels graph runtime_rules",
    "algebra targets",
    "results support",
    "errors",
)
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
PACKAGE = REPOSITORY / "fusion"


def imported_by(source):
    """Also inside functions, and for types alone."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{each.name}" for each in node.names)


def faults(part, source):
    for name in imported_by(source):
        root, other, *_ = *name.split("."), None
        if root == "fusion" and other not in (part, "__version__") and DEPTHS.get(other, 0) <= DEPTHS[part]:
            yield name
        if root in ("onnx", "onnx_ir") and part in ("kernels", "algebra", "targets", "results", "support"):
            yield name


def test_each_module_imports_only_from_lower_layers():
    found = {
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        for name in faults(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_text())
    }
    assert not found


def test_an_import_upwards_or_sideways_is_noticed():
    source = "import fusion, onnx_ir\nfrom fusion import errors, graph\ndef f():\n import fusion.passes.fuse"
    assert set(faults("kernels", source)) == {"fusion", "onnx_ir", "fusion.graph", "fusion.passes.fuse"}
