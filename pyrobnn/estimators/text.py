"""Free text as a few numbers, by latent semantic analysis of its words and their parts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

_BUCKETS, _TOPICS = 2**13, 32
_TEXTS_TO_LEARN_FROM = 5000
_VARIANCE = 1 / 8  # of each topic, so that a text weighs as much as four numbers


class Topics(NamedTuple):
    rarity: np.ndarray  # of each bucket
    directions: np.ndarray  # (buckets, topics)
    centre: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray) -> "Topics":
        distinct = np.unique(cells)
        counts = _counts(distinct[:: -(-len(distinct) // _TEXTS_TO_LEARN_FROM)])
        rarity = TfidfTransformer().fit(counts).idf_
        weighted = normalize(counts.multiply(rarity))
        directions = randomized_svd(weighted, _TOPICS, random_state=0)[2].T
        scores = weighted @ directions
        directions = directions * _VARIANCE**0.5 / scores.std(0).clip(1e-2)
        return cls(rarity, directions, (weighted @ directions).mean(0))

    def __call__(self, cells: np.ndarray) -> np.ndarray:
        found: np.ndarray = normalize(_counts(cells).multiply(self.rarity)) @ self.directions
        return found - self.centre


def _counts(cells: np.ndarray) -> sparse.csr_matrix:
    """Saved estimators rely on these settings."""
    options = {"analyzer": "char_wb", "ngram_range": (3, 4), "alternate_sign": False, "norm": None}
    return HashingVectorizer(n_features=_BUCKETS, **options).transform(cells)
