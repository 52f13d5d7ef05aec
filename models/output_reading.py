"""How a `BNN` finds the channels and logits of its network's output, and warns of ambiguity."""

from abc import abstractmethod

from torch import Tensor

from pyrobnn.errors import warn
from pyrobnn.likelihoods import Bernoulli, Likelihood
from pyrobnn.likelihoods.augmented import of_one_view
from pyrobnn.models import channels
from pyrobnn.models.ending import Ending
from pyrobnn.primitives import sites


class ReadsOutput:
    # These are the values for a model that an earlier release has pickled.
    channel_axis: int | None = None
    takes_output_as_is = True  # with its channels last, and any final softmax or sigmoid
    _has_seen_targets = False
    _warned: tuple[str, ...] = ()

    @property
    @abstractmethod
    def likelihood(self) -> Likelihood: ...

    def _new_ending(self) -> Ending:
        inner = of_one_view(self.likelihood)
        return Ending(inner.takes_logits and not self._is_as_is, isinstance(inner, Bernoulli))

    def _with_channels_last(
        self, output: Tensor, draw_dims: int, y: Tensor | None, ending: Ending
    ) -> tuple[Tensor, bool]:
        """The output with a last axis of channels, and whether those had been first."""
        shape = tuple(output.shape[draw_dims:])
        if y is not None and not self._has_seen_targets and self._finds_channels(shape):
            self.takes_output_as_is = channels.targets_fit_only_last(shape, y.shape, ending)
            self._has_seen_targets = True
        if ending.squashing and of_one_view(self.likelihood).takes_logits:
            self._warn_of_squashing(ending)
        if len(shape) == 1 or (
            self._finds_channels(shape) and channels.has_lost_its_channel(shape, ending)
        ):
            return output.unsqueeze(-1), False
        is_first = self._has_channels_first(shape, ending)
        return (output.movedim(draw_dims + 1, -1) if is_first else output), is_first

    @property
    def _is_as_is(self) -> bool:
        return self.takes_output_as_is or sites.output_as_is.get()

    def _finds_channels(self, shape: tuple[int, ...]) -> bool:
        """A likelihood of the user's own was written for the output as it is."""
        is_open = len(shape) > 2 and self.channel_axis is None and not self._is_as_is
        return is_open and channels.are_left_to_find(shape, self.likelihood)

    def _has_channels_first(self, shape: tuple[int, ...], ending: Ending) -> bool:
        if not self._finds_channels(shape):
            is_kept = len(shape) > 2 and self.takes_output_as_is and self.channel_axis is None
            if is_kept and channels.are_first(shape, ending)[0]:
                self._warn_once(
                    "channels",
                    f"The network's output has shape {shape}. Its channels seem to be on axis 1, "
                    "but are read from the last, as the targets or the saved run have them. Say "
                    "which with BNN(..., channel_axis=1) or channel_axis=-1.",
                )
            return len(shape) > 2 and self.channel_axis == 1
        is_first, is_guess = channels.are_first(shape, ending)
        if is_guess:
            self._warn_once(
                "channels",
                f"The network's output has shape {shape}, so its channels could be on axis 1 or "
                f"on the last. They are read {'first, from axis 1' if is_first else 'last'}. Say "
                "which with BNN(..., channel_axis=1) or channel_axis=-1.",
            )
        return is_first

    def _warn_of_squashing(self, ending: Ending) -> None:
        name = ending.squashing
        effect = (
            f"would apply another. The network's {name} is skipped; remove it."
            if ending.wants_logits
            else "applies another, as it did in the saved fit. Remove it, and fit again."
        )
        message = f"The network ends in a {name}, and the likelihood, which takes logits, {effect}"
        self._warn_once(f"logits {ending.wants_logits}", message)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned = (*self._warned, topic)
            warn(message)
