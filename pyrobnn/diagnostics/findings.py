"""The result of one check, and the report that collects them."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check in a `Diagnosis`.

    Attributes:
        name: The name of the check, such as "R-hat".
        status: "ok", "bad", or "note" for a remark or a lesser fault that a sound fit can have.
        value: The number that was judged, or None if there is none.
        text: What was found, in words.
        advice: What to try, or an empty string.
    """

    name: str
    status: Literal["ok", "bad", "note"]
    value: float | None
    text: str
    advice: str = ""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """A report on a fit, as `Posterior.diagnose` and `check_spread` return it.

    Print it to read what was found and what to try. Index it by the name of a check, as in
    `diagnosis["R-hat"]`, or iterate over it, to get the findings. A name that it lacks raises a
    `KeyError`, which lists the names that it has.

    Each finding has a `name`, a `status`, a `value`, a `text` and an `advice`. The status is "ok",
    "bad", or "note" for a remark or a lesser fault that a sound fit can have. The value is the
    number that was judged, such as the worst R-hat, or None if there is none.

    Attributes:
        findings: The findings, as a tuple in the order of the report.

    Examples:
        >>> import torch, pyrobnn
        >>> x, y = torch.randn(40, 3), torch.randn(40)
        >>> ensemble = pyrobnn.Ensemble(pyrobnn.BNN(torch.nn.Linear(3, 1)), 4)
        >>> posterior = ensemble.fit(x[:20], y[:20], num_steps=10, progress=False)
        >>> diagnosis = posterior.diagnose(x[:20], y[:20])
        >>> [finding.name for finding in diagnosis]
        ['Convergence', 'Pareto k', 'Coverage']
    """

    findings: tuple[Finding, ...]

    @classmethod
    def of_parts(cls, parts: Mapping[str, "Diagnosis"]) -> "Diagnosis":
        named = ((label, finding) for label, part in parts.items() for finding in part)
        return cls(tuple(replace(f, name=f"{label}: {f.name}") for label, f in named))

    @property
    def ok(self) -> bool:
        """Whether no finding is "bad". That is evidence of a sound fit, but not proof of one."""
        return all(finding.status != "bad" for finding in self.findings)

    def __getitem__(self, name: str) -> Finding:
        for finding in self.findings:
            if finding.name == name:
                return finding
        raise KeyError(
            f"No finding is named {name!r}; there are {[f.name for f in self.findings]}."
        )

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __repr__(self) -> str:
        paragraphs = []
        for finding in self.findings:
            advice = f" Try: {finding.advice}" if finding.advice else ""
            line = f"{f'[{finding.status}]':7}{finding.name}: {finding.text}{advice}"
            paragraphs.append(textwrap.fill(line, 100, subsequent_indent=" " * 7))
        bad = sum(finding.status == "bad" for finding in self.findings)
        return "\n".join([*paragraphs, f"{bad} check(s) failed." if bad else "No check failed."])
