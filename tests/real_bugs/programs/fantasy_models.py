"""Scores candidates by conditioning a Gaussian process on each, with gradients through it."""

import gc

import gpytorch
import torch


class Process(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets):
        super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.RBFKernel()

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))


process = Process(torch.rand(100, 2), torch.randn(100)).eval()
with gpytorch.settings.detach_test_caches(False):
    process(torch.rand(4, 2))
    for round in range(80):
        fantasy = process.get_fantasy_model(torch.rand(1, 2), torch.randn(1))
        fantasy(torch.rand(4, 2)).mean.sum().item()
        if round % 4 == 0:
            gc.collect()
