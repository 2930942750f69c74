"""Writes a benchmark model: generate.py SHAPE:MIX[:LAYERS] FILE."""

import dataclasses
import os
import sys

import bench_models


def generate(model: str, path: str) -> None:
    name, mix, *layers = model.split(":")
    shape = bench_models.SHAPES[name]
    if layers:
        shape = dataclasses.replace(shape, layers=int(layers[0]))
    bench_models.write(path + ".part", shape, mix, seed=1)
    os.replace(path + ".part", path)


generate(*sys.argv[1:])
