"""Random attention depends on the inputs, so it is drawn as the model runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrobnn.core.data import TensorFormat, copies
from pyrobnn.posterior.sources import SOURCES, Draws, Source, grouped, ungrouped
from pyrobnn.primitives import sites


class AttentionDraws(Source):
    """`rest` has the sites that all rows share, and `spreads` each attention site's heads."""

    kind = "attention"

    def __init__(self, rest: Source, spreads: Mapping[str, Tensor]) -> None:
        self._rest = rest
        self._spreads = copies(spreads)

    @property
    def tensor_format(self) -> TensorFormat:
        return TensorFormat.of(next(iter(self._spreads.values())))

    def handler(self, is_plan: bool) -> Messenger:
        return _Attend(self._spreads)

    def blocks(self, count: int) -> Iterator[Draws]:
        return self._rest.blocks(count)

    def example(self) -> Draws:
        return self._rest.example()

    def moments(self) -> tuple[Draws, Draws]:
        return self._rest.moments()

    def distribution(self, name: str, earlier: Mapping[str, Tensor]) -> Any:
        return self._rest.distribution(name, earlier)

    def state(self) -> tuple[dict[str, Tensor], Any]:
        tensors, description = self._rest.state()
        rest = {"kind": self._rest.kind, "description": description}
        return grouped({"rest": tensors, "spreads": self._spreads}), rest

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], description: Any) -> "AttentionDraws":
        kind = SOURCES[description["kind"]]
        rest = kind.from_state(ungrouped(tensors, "rest"), description["description"])
        return cls(rest, ungrouped(tensors, "spreads"))


class _Attend(Messenger):
    def __init__(self, spreads: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._spreads = spreads

    def _pyro_sample(self, msg: sites.Site) -> None:
        if scores := msg["infer"].get(sites.SCORES):
            msg["value"] = scores.posterior(self._spreads[msg["name"]]).rsample()
            msg["stop"] = True
