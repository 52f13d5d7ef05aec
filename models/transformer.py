"""A transformer encoder whose attention may be random (Cinquin et al. 2021)."""

from contextvars import ContextVar
from typing import Any, Literal

import pyro
import torch
from torch import Tensor, nn

from pyrobnn.core import checks
from pyrobnn.distributions.attention import Scores, masked_softmax
from pyrobnn.primitives import sites

# Set by `BNN`. Outside one, attention is plain, so the network can be trained as usual.
rows_plate: ContextVar[Any] = ContextVar("rows_plate", default=None)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, site: str, kind: str | None, prior: float) -> None:
        super().__init__()
        self._heads, self._site, self._kind, self._prior = heads, site, kind, prior
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor, pairs: Tensor) -> Tensor:
        projected = self.project(self.norm(states)).unflatten(-1, (3, self._heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        weights = self._attention(queries @ keys.mT * keys.shape[-1] ** -0.5, pairs)
        states = states + self.merge((weights @ values).transpose(1, 2).flatten(2))
        result: Tensor = states + self.dense(states)
        return result

    def _attention(self, values: Tensor, pairs: Tensor) -> Tensor:
        plate = rows_plate.get()
        if self._kind is None or plate is None:
            return masked_softmax(values, pairs)
        scores = Scores(self._kind, values, pairs)
        infer: Any = {sites.SCORES: scores, sites.START: scores.plain()}
        with plate:
            return scores.weights(pyro.sample(self._site, scores.prior(self._prior), infer=infer))


class Transformer(nn.Module):
    """A small transformer encoder for sequences, whose attention can be random.

    The layers normalise before attention (pre-norm), and the position embeddings are learned. In
    a `BNN`, the weights can be random like those of any network. With `attention`, each layer
    also gets a site "attention.{layer}" inside the data plate (Cinquin et al. 2021), which
    `guides.AutoAttention` fits. Outside a `BNN` the attention is deterministic, so you can first
    train the network as usual.

    For padded sequences, the input of the `BNN` is the pair `(x, mask)` or a dict with those two
    keys, and a `DataLoader` must yield `((x, mask), y)`.

    Args:
        num_outputs: The number of outputs for each sequence, or for each position without `pool`.
        num_tokens: The size of the vocabulary, if the inputs are token numbers. Give exactly one
            of `num_tokens` and `num_features`.
        num_features: The number of features at each position, if the inputs are vectors.
        width: The width of the hidden states: a multiple of `num_heads`, and 32 by default.
        num_heads: The number of attention heads in each layer, 4 by default.
        num_layers: The number of layers, 2 by default.
        max_length: The length of the longest sequence that the network accepts, 128 by default.
        pool: Whether to average over the real positions and give one output for each sequence,
            which is the default. Otherwise each position has its own output, as in tagging.
        attention: What is random in the attention. "gaussian" makes the scores before the softmax
            random, and "dirichlet" makes each query's attention weights random. The default,
            `None`, gives ordinary attention.
        attention_prior: The parameter c of the attention's prior, 1 by default. Gaussian scores
            have the prior N(0, c²), and Dirichlet weights have the prior Dirichlet(c, ..., c).

    Raises:
        ValueError: If both or neither of `num_tokens` and `num_features` are given, if `width` is
            not a multiple of `num_heads`, or if another option has an invalid value.

    Examples:
        >>> import torch, pyrobnn
        >>> net = pyrobnn.models.Transformer(2, num_tokens=20, width=8, num_layers=1)
        >>> tokens = torch.tensor([[4, 7, 1], [9, 3, 0]])
        >>> net(tokens, mask=tokens > 0).shape
        torch.Size([2, 2])
    """

    def __init__(
        self,
        num_outputs: int,
        *,
        num_tokens: int | None = None,
        num_features: int | None = None,
        width: int = 32,
        num_heads: int = 4,
        num_layers: int = 2,
        max_length: int = 128,
        pool: bool = True,
        attention: Literal["gaussian", "dirichlet"] | None = None,
        attention_prior: float = 1.0,
    ) -> None:
        super().__init__()
        if (num_tokens is None) == (num_features is None):
            raise ValueError("Give either num_tokens, for token numbers, or num_features.")
        if checks.count("width", width) % checks.count("num_heads", num_heads):
            raise ValueError(f"width={width} must be a multiple of num_heads={num_heads}.")
        self.attention = checks.one_of("attention", attention, (None, "gaussian", "dirichlet"))
        self.pool, prior = pool, checks.positive("attention_prior", attention_prior)
        self.embed = (
            nn.Linear(checks.count("num_features", num_features), width)
            if num_tokens is None
            else nn.Embedding(checks.count("num_tokens", num_tokens), width)
        )
        self.positions = nn.Embedding(checks.count("max_length", max_length), width)
        self.blocks = nn.ModuleList(
            _Block(width, num_heads, f"attention.{layer}", attention, prior)
            for layer in range(checks.count("num_layers", num_layers))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, checks.count("num_outputs", num_outputs))

    @property
    def saved_label(self) -> str:
        return f"Transformer({self.attention or 'plain'} attention)"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the outputs for a batch of sequences.

        Args:
            x: Token numbers of shape (rows, length), or vectors of shape
                (rows, length, `num_features`).
            mask: An array of shape (rows, length) that is true at real positions and false at
                padding. `None` means that there is no padding.

        Returns:
            A tensor of shape (rows, `num_outputs`). Without `pool` its shape is
            (rows, length, `num_outputs`), and it is zero at padded positions.

        Raises:
            ValueError: If a shape is wrong, the length exceeds `max_length`, a token is out of
                range, or a row consists only of padding.
        """
        real = self.checked_mask(x, mask)
        given = x.long() if isinstance(self.embed, nn.Embedding) else x.to(self.embed.weight.dtype)
        states = self.embed(given) + self.positions.weight[: x.shape[1]]
        pairs = real[:, None, :, None] & real[:, None, None, :]
        for block in self.blocks:
            states = block(states, pairs)
        states, real = self.norm(states), real[..., None]
        if self.pool:
            states = (states * real).sum(1) / real.sum(1)
        outputs: Tensor = self.head(states)
        return outputs if self.pool else outputs * real

    def checked_mask(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        limit, of_tokens = len(self.positions.weight), isinstance(self.embed, nn.Embedding)
        if x.dim() != (2 if of_tokens else 3) or x.shape[1] > limit:
            raise ValueError(
                f"x needs the shape (rows, length{'' if of_tokens else ', features'}), with a "
                f"length of at most max_length={limit}; got {tuple(x.shape)}."
            )
        if of_tokens:
            count = len(self.embed.weight)
            checks.require(
                lambda: (x >= 0) & (x < count) & (x % 1 == 0),
                lambda bad: (
                    f"Tokens must be whole numbers from 0 to {count - 1}; x has {x[bad][0]}."
                ),
            )
        if mask is None:
            return x.new_ones(x.shape[:2], dtype=torch.bool)
        if mask.shape != x.shape[:2]:
            raise ValueError(f"mask needs the shape {tuple(x.shape[:2])}; got {tuple(mask.shape)}.")
        checks.require(
            lambda: mask.bool().any(1),
            lambda bad: (
                f"Row {checks.first_index(bad)[0]} is all padding; mask is true where real."
            ),
        )
        return mask.bool()
