"""Autoguides. Each is a Pyro `AutoGuide` with a `posterior()`."""

from pyrobnn.guides.mean_field import AutoMeanField

__all__ = ["AutoMeanField"]
