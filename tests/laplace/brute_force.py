"""The Laplace approximation of a plain network, from its whole Jacobian and autograd's Hessians."""

import math

import torch
from torch.func import functional_call, hessian, jacrev


class BruteForce:
    """`log_prob(output, target)` is one row's; `scales` are the priors' standard deviations."""

    def __init__(self, net, x, y, log_prob, scales, empirical=False):
        self.net, self.names = net.eval(), list(scales)
        self.mode = torch.cat([net.get_parameter(n).detach().flatten() for n in self.names])
        self.sizes = [net.get_parameter(n).numel() for n in self.names]
        self.prior = torch.cat(
            [torch.full((k,), scales[n] ** -2.0) for n, k in zip(scales, self.sizes, strict=True)]
        ).to(self.mode)
        outputs, jacobians = self.linearise(x)
        self.curvature = 0
        for output, jacobian, target in zip(outputs, jacobians, y, strict=True):
            slope = jacrev(log_prob)(output, target)
            inner = slope.outer(slope) if empirical else -hessian(log_prob)(output, target)
            self.curvature = self.curvature + jacobian.T @ inner @ jacobian
        self.fit = sum(map(log_prob, outputs, y))

    def outputs(self, flat, x):
        parts = zip(self.names, flat.split(self.sizes), strict=True)
        weights = {n: part.view_as(self.net.get_parameter(n)) for n, part in parts}
        return functional_call(self.net, weights, (x,)).flatten(1)

    def linearise(self, x):
        jacobian = torch.autograd.functional.jacobian(lambda w: self.outputs(w, x), self.mode)
        return self.outputs(self.mode, x).detach(), jacobian

    def precision(self, curvature):
        kept = self.curvature if curvature == "full" else self.curvature.diagonal().diag()
        return kept + self.prior.diag()

    def log_evidence(self, curvature):
        penalty = self.prior @ self.mode**2 - self.prior.log().sum()
        return float(self.fit - (penalty + self.precision(curvature).logdet()) / 2)

    def moments(self, x, curvature):
        outputs, jacobians = self.linearise(x)
        return outputs, jacobians @ self.precision(curvature).inverse() @ jacobians.mT


def gaussian_evidence(x, y, precision, noise):
    """Of y = x w + N(0, noise²), with w ~ N(0, diag(1 / precision))."""
    covariance = (x / precision) @ x.T + noise**2 * torch.eye(len(x), dtype=x.dtype)
    return (
        -(y @ covariance.inverse() @ y + covariance.logdet() + len(x) * math.log(2 * math.pi)) / 2
    )
