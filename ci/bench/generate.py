"""Writes a benchmark model: generate.py SHAPE:MIX[:LAYERS] FILE, or generate.py FAMILY:TYPE FILE."""

import dataclasses
import os
import sys

import bench_models
import tiny_models


def generate(model: str, path: str) -> None:
    name, kind, *layers = model.split(":")
    if name in tiny_models.RECIPES:
        tiny_models.write(name, path + ".part", kind)
    else:
        shape = bench_models.SHAPES[name]
        if layers:
            shape = dataclasses.replace(shape, layers=int(layers[0]))
        bench_models.write(path + ".part", shape, kind, seed=1)
    os.replace(path + ".part", path)


generate(*sys.argv[1:])
