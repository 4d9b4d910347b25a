"""Trains shapes.onnx, and draws triangle.png. It needs torch and onnxscript, and about a minute."""

from pathlib import Path

import onnx
import torch
from PIL import Image
from shapes import NAMES, draw
from torch import nn

HERE = Path(__file__).parent
STEPS, BATCH = 500, 48


def block(channels, features, stride):
    convolution = nn.Conv2d(channels, features, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(features), nn.ReLU())


def train():
    blocks = [block(1, 16, 2), block(16, 32, 2), block(32, 32, 1), block(32, 32, 1)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(NAMES)))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    for step in range(STEPS):
        images, labels = map(torch.from_numpy, draw(BATCH, seed=[1, step]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    return nn.Sequential(model, nn.Softmax(1)).eval()


def main():
    torch.manual_seed(0)
    model = train()
    images, labels = draw(1000, seed=0)
    guesses = model(torch.from_numpy(images)).argmax(1).numpy()
    print(f"{(guesses == labels).sum()} of {len(labels)} new drawings are named correctly")
    exported = torch.onnx.export(
        model,
        (torch.from_numpy(images[:2]),),
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        verbose=False,
    ).model_proto
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # They hold stack traces, with this machine's paths.
    onnx.save(exported, HERE / "shapes.onnx")
    triangle = images[labels == NAMES.index("triangle")][0, 0]
    Image.fromarray((triangle * 255).round().astype("uint8")).save(HERE / "triangle.png")


if __name__ == "__main__":
    main()
