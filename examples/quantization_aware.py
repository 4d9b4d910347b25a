"""Wins back the accuracy that quantization loses, by fine-tuning with the rounding in place.

    python examples/train_digits.py digits.onnx
    python examples/quantization_aware.py digits.onnx small.onnx

Eight bits cost this network nothing, so it is held to fewer. The file holds int8 tensors.
"""

import sys

from train_digits import accuracy, fit, split_digits

import tensorkiln as tk
from tensorkiln import train

BITS = {"weight_bits": 2, "activation_bits": 4}


def main(source="digits.onnx", path="small.onnx"):
    (images, labels), held_out = split_digits()
    graph, calibration = tk.load(source), [{"images": images[:256]}]
    rounded = train.fake_quantize(graph, calibration=calibration, **BITS)

    model = train.Model(rounded)
    fit(model, images, labels, epochs=8, learning_rate=0.003)
    tk.save(tk.quantize(model.graph()), path)

    graphs = {
        "float32": graph,
        "8 bits": tk.quantize(graph, calibration=calibration),
        "few bits": tk.quantize(rounded),
        "few bits, fine-tuned": tk.load(path),
    }
    scores = {name: accuracy(each, *held_out) for name, each in graphs.items()}
    print("Few bits are {} for weights and {} for activations.".format(*BITS.values()))
    for name, score in scores.items():
        print(f"{name:22}{score:7.1%}")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:])
