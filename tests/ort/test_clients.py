"""Libraries as PyPI has them, alone and under `fuse exec`. Their Python has no fuse of its own."""

import http.client
import json
import socket
import subprocess
import textwrap

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from tests.ort.support import EXEC, FUSE, WHOLLY_OURS, our_lines, run
from tests.runtime.models import noise, parse
from tests.support import MODEL_TOLERANCE, installed, relative_error

pytestmark = pytest.mark.ci

COUNT_LAUNCHES = """
import atexit, sys

@atexit.register
def count():
    if provider := sys.modules.get("fusion.ort.provider"):
        print([piece.session.stats.launches for _, piece, _ in provider._pieces.values()])
"""
TOLERANCE = MODEL_TOLERANCE["float32"]


@pytest.fixture
def programs():
    return installed("FUSE_TEST_CLIENTS", "the applications that .ci/run installs") / "bin"


@pytest.fixture
def both_ways(programs, tmp_path):
    """What a program calls `answer`, with us and without; and our lines."""
    picture = Image.new("RGB", (96, 64), "white")
    ImageDraw.Draw(picture).multiline_text(
        (8, 4), "Fuse 42\nRadeon", "black", ImageFont.load_default(20), spacing=10
    )
    picture.save(tmp_path / "picture.png")
    (tmp_path / "sitecustomize.py").write_text(COUNT_LAUNCHES)

    def compare(text, **variables):
        text = f"{textwrap.dedent(text)}\nimport json; print(json.dumps(answer))"
        command, variables = (programs / "python", "-c", text), variables | {"PYTHONPATH": tmp_path}
        alone = run(*command, cwd=tmp_path, **variables)
        launcher = (*FUSE, "exec", "--device", "emulator:gfx1030", "--")  # the quickest to emulate
        under = run(*launcher, *command, cwd=tmp_path, timeout=900, **variables)
        answer, launches = map(json.loads, under.stdout.splitlines()[-2:])
        assert launches and all(launches), launches
        lines = our_lines(under)
        assert lines and all(" runs on emulated gfx1030, with " in line for line in lines), lines
        return answer, json.loads(alone.stdout.splitlines()[-1]), lines

    return compare


def test_rapidocr_with_its_own_models(both_ways):
    ours, theirs, lines = both_ways(
        """
        from rapidocr import RapidOCR
        reader = RapidOCR(params={"Det.limit_side_len": 64})
        result = reader("picture.png")
        answer = {"texts": result.txts, "boxes": result.boxes.tolist(), "scores": result.scores}
        """
    )
    assert ours["texts"] == theirs["texts"] == ["Fuse 42", "Radeon"]
    assert ours["boxes"] == theirs["boxes"]
    assert ours["scores"] == pytest.approx(theirs["scores"], rel=TOLERANCE)
    assert len(lines) == 3 and all(line.endswith("0 nodes on the CPU") for line in lines)


def test_rembg_with_a_seeded_model(both_ways, tmp_path):
    model = parse(
        """g (float[1, 3, 320, 320] x) => (float[1, 1, 320, 320] y) <float[4] scales = {1, 1, 8, 8}> {
            a = Conv<strides = [4, 4], pads = [1, 1, 1, 1]>(x, W) b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv<pads = [1, 1, 1, 1]>(c, V)
            e = Resize<mode = "linear">(d, , scales) y = Sigmoid(e)
        }""",
        W=noise(8, 3, 3, 3) / 5,
        V=noise(1, 8, 3, 3) / 8,
    )
    onnx.save(model, tmp_path / "cutout.onnx")
    ours, theirs, _ = both_ways(
        """
        import numpy, PIL.Image, rembg
        session = rembg.new_session("u2net_custom", model_path="cutout.onnx")
        answer = numpy.array(rembg.remove(PIL.Image.open("picture.png"), session=session))[..., 3].tolist()
        """,
        U2NET_HOME=tmp_path,
    )
    assert np.ptp(theirs) > 100
    assert np.abs(np.subtract(ours, theirs)).max() <= 1  # It truncates to a byte.


def test_insightface_with_a_seeded_model(both_ways, tmp_path):
    model = parse(
        """g (float[n, 3, 112, 112] x) => (float[n, 32] y) {
            a = Conv<strides = [4, 4], pads = [1, 1, 1, 1]>(x, W) b = PRelu(a, S)
            c = Conv<strides = [4, 4], pads = [1, 1, 1, 1]>(b, V)
            d = Flatten(c) y = Gemm<transB = 1>(d, M)
        }""",
        W=noise(8, 3, 3, 3),
        S=noise(8, 1, 1),
        V=noise(8, 8, 3, 3),
        M=noise(32, 8 * 7 * 7),
    )
    onnx.save(model, tmp_path / "faces.onnx")
    ours, theirs, _ = both_ways(
        """
        import cv2, insightface
        model = insightface.model_zoo.get_model("faces.onnx")
        model.prepare(ctx_id=-1)
        answer = model.get_feat(cv2.imread("picture.png")).tolist()
        """
    )
    assert relative_error(np.array(ours), np.array(theirs)) <= TOLERANCE


def test_piper_with_a_real_voice(both_ways):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, _ = (hf_hub_download("rhasspy/piper-voices", each) for each in (name, f"{name}.json"))
    ours, theirs, _ = both_ways(
        f"""
        from piper import PiperVoice, SynthesisConfig
        voice = PiperVoice.load({voice!r})
        [chunk] = voice.synthesize("Hi", SynthesisConfig(length_scale=0.5, noise_scale=0, noise_w_scale=0))
        answer = chunk.audio_float_array.tolist()
        """
    )
    assert len(theirs) > 1000
    assert relative_error(np.array(ours), np.array(theirs)) <= TOLERANCE


SERVER = """
import numpy, onnxruntime

session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])

def app(environment, start):
    start("200 OK", [])
    [y] = session.run(None, {"x": numpy.array([-1, 2], "float32")})
    return [f"{session.get_providers()[0]} {y}".encode()]
"""


def test_gunicorns_workers(programs, tmp_path):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    (tmp_path / "server.py").write_text(SERVER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ("--workers", "2", "--bind", f"fd://{listener.fileno()}", "--no-control-socket")
        command = (*EXEC, programs / "gunicorn", *options, "server:app")
        settings = {"pass_fds": [listener.fileno()], "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, **settings) as server:
            try:
                lines = (line for line in server.stderr if line.startswith("fuse: "))
                assert [next(lines), next(lines)] == [f"fuse: m.onnx {WHOLLY_OURS}\n"] * 2
                connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
                connection.request("GET", "/")
                assert connection.getresponse().read() == b"FusionExecutionProvider [0. 2.]"
            finally:
                server.terminate()
                server.communicate()
    assert server.returncode == 0
