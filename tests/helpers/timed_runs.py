"""A small classifier with its data, for the tests of timed runs."""

import numpy as np
import onnx

from tests.helpers.builders import make_labelled_samples, make_random_layers, run_model, save_csv, save_mlp

DATA = "--data train.csv --val test.csv --target label"


def save_confident_classifier():
    """Write model.onnx, train.csv and test.csv, and return the model's path."""
    layers = make_random_layers((6, 128, 64, 3), seed=4)
    layers[0][0][:, 4:] = 0
    weight, bias = layers[-1]
    centre = run_model(save_mlp("model.onnx", layers), np.random.default_rng(0).normal(size=(500, 6))).mean(axis=0)
    path = save_mlp("model.onnx", [*layers[:-1], (20 * weight, 20 * (bias - centre))])
    save_csv("train.csv", *make_labelled_samples(path, 1000, seed=1))
    save_csv("test.csv", *make_labelled_samples(path, 2000, seed=2))
    return path


def compute_held_out_drop(path):
    x, labels = make_labelled_samples("model.onnx", 20_000, seed=3)
    return 100 * np.mean(run_model(path, x).argmax(axis=1) != labels)


def read_weights(path):
    return {tensor.name: tensor.raw_data for tensor in onnx.load(path).graph.initializer}
