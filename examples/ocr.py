"""Read the text in a picture with PP-OCR, on our runtime and on ONNX Runtime.

    python examples/ocr.py DETECTOR.onnx RECOGNISER.onnx picture.png [--device emulator]

The models are PaddleOCR's, as RapidOCR exports them: the recogniser holds its alphabet as metadata.
The reader is the same code for both runtimes. It takes lines to be upright, and needs Pillow.
"""

import argparse
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

import fusion

LONGEST_SIDE, SIDE_MULTIPLE = 960, 32
LINE_HEIGHT = 48
TEXT_PROBABILITY, BOX_PROBABILITY = 0.3, 0.5
UNSHRINK = 1.6
"""The detector marks only the core of a line."""


def read(picture, detector, recogniser):
    """The lines of text, from the top."""
    alphabet = ["", *recogniser.get_modelmeta().custom_metadata_map["character"].split("\n"), " "]
    lines = (recognise(picture.crop(box), recogniser, alphabet) for box in detect(picture, detector))
    return [line for line in lines if line]


def detect(picture, detector):
    """The left, top, right and bottom of each line."""
    scale = min(1, LONGEST_SIDE / max(picture.size))
    size = [max(1, round(side * scale / SIDE_MULTIPLE)) * SIDE_MULTIPLE for side in picture.size]
    probabilities = infer(detector, picture.resize(size))[0]
    for left, top, right, bottom in regions(probabilities > TEXT_PROBABILITY):
        width, height = right - left, bottom - top
        if min(width, height) >= 3 and probabilities[top:bottom, left:right].mean() > BOX_PROBABILITY:
            margin = UNSHRINK * width * height / (2 * (width + height))
            corners = np.array([[left - margin, top - margin], [right + margin, bottom + margin]])
            yield tuple(np.clip(corners * picture.size / size, 0, picture.size).round().astype(int).flat)


def regions(mask):
    """The boxes around a mask's connected regions, from the top."""
    unvisited = set(map(tuple, np.argwhere(mask).tolist()))
    for start in sorted(unvisited):
        if start not in unvisited:
            continue
        unvisited.remove(start)
        region = [start]
        for y, x in region:
            neighbours = unvisited & {(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)}
            unvisited -= neighbours
            region.extend(neighbours)
        rows, columns = zip(*region, strict=True)
        yield min(columns), min(rows), max(columns) + 1, max(rows) + 1


def recognise(line, recogniser, alphabet):
    """Each line has a width of its own, and none of them compiles anything."""
    width = max(LINE_HEIGHT, round(line.width * LINE_HEIGHT / line.height))
    symbols = infer(recogniser, line.resize((width, LINE_HEIGHT))).argmax(axis=-1)
    without_repeats = symbols[np.diff(symbols, prepend=-1) != 0]
    return "".join(alphabet[symbol] for symbol in without_repeats).strip()


def infer(session, picture):
    blue_first = np.asarray(picture, np.float32).transpose(2, 0, 1)[None, ::-1]
    return session.run(None, {session.get_inputs()[0].name: blue_first / 127.5 - 1})[0][0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("detector", "recogniser", "picture"):
        parser.add_argument(name)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    picture = ImageOps.exif_transpose(Image.open(options.picture)).convert("RGB")
    with (
        fusion.InferenceSession(options.detector, options.device) as detector,
        fusion.InferenceSession(options.recogniser, options.device) as recogniser,
    ):
        lines = read(picture, detector, recogniser)
    print(*lines, sep="\n")
    cpu_nodes = len(detector.stats.cpu_nodes + recogniser.stats.cpu_nodes)
    print(f"\nRead on {detector.stats.device}, with {cpu_nodes} nodes on the CPU.")
    theirs = read(picture, *map(onnxruntime.InferenceSession, (options.detector, options.recogniser)))
    print("ONNX Runtime reads the same." if theirs == lines else f"ONNX Runtime reads {theirs}.")
    return int(theirs != lines)


if __name__ == "__main__":
    sys.exit(main())
