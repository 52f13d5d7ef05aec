"""Guides as a user would write them."""

import pyro.distributions as dist
import torch

from pyrobnn import guides


class SharedScale(guides.Guide):
    def initial_parameters(self, name, value):
        return {"loc": value, "rho": -4.0}

    def distribution(self, name, parameters):
        return dist.Normal(parameters["loc"], parameters["rho"].exp())


class Student(SharedScale):
    df = 9.0

    def distribution(self, name, parameters):
        return dist.StudentT(self.df, parameters["loc"], parameters["rho"].exp())


class LowRank(guides.Guide):
    def initial_parameters(self, name, value):
        loc = value.flatten()
        factor = 0.01 * torch.randn(len(loc), 1)
        return {"loc": loc, "rho": torch.full_like(loc, -4.0), "factor": factor}

    def distribution(self, name, parameters):
        variance = (2 * parameters["rho"]).exp()
        return dist.LowRankMultivariateNormal(parameters["loc"], parameters["factor"], variance)
