"""Guides: families of distributions that variational inference fits to a model's posterior.

Each is a Pyro `AutoGuide`. Train one with `pyrobnn.SVI` or `pyro.infer.SVI`, and then call its
`posterior()`. `AutoMixture` is the usual first choice.
"""

from pyrobnn.guides.attention import AutoAttention
from pyrobnn.guides.custom import Guide
from pyrobnn.guides.dropout import AutoDropConnect, AutoDropout
from pyrobnn.guides.global_inducing import AutoGlobalInducing
from pyrobnn.guides.het_sngp import AutoHetSNGP
from pyrobnn.guides.inducing_point import AutoInducingPoint
from pyrobnn.guides.matrix_normal import AutoMatrixNormal
from pyrobnn.guides.mean_field import AutoMeanField
from pyrobnn.guides.mixture import AutoMixture
from pyrobnn.guides.variational_dropout import AutoVariationalDropout

__all__ = [
    "AutoAttention",
    "AutoDropConnect",
    "AutoDropout",
    "AutoGlobalInducing",
    "AutoHetSNGP",
    "AutoInducingPoint",
    "AutoMatrixNormal",
    "AutoMeanField",
    "AutoMixture",
    "AutoVariationalDropout",
    "Guide",
]
