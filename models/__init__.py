"""Classes that turn a torch network into a Pyro model, and some ready-made networks."""

from pyrobnn.models.architectures import MLP, EvidentialHead, LeNet, ResNet
from pyrobnn.models.bayesian_net import BayesianNet
from pyrobnn.models.bnn import BNN
from pyrobnn.models.sngp import SNGP
from pyrobnn.models.transformer import Transformer

__all__ = ["BNN", "MLP", "SNGP", "BayesianNet", "EvidentialHead", "LeNet", "ResNet", "Transformer"]
