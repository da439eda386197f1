"""Extracts features from each image with a new extractor over one encoder."""

import torch
from bdpy.dl.torch import FeatureExtractor

encoder = torch.nn.Sequential()
encoder.add_module("first", torch.nn.Conv2d(3, 8, 3))
encoder.add_module("second", torch.nn.Conv2d(8, 8, 3))


def features(image):
    return FeatureExtractor(encoder, ["second"])(image)["second"].mean()


for _ in range(80):
    features(torch.randn(1, 3, 32, 32))
