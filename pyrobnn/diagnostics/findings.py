"""What a check reports, and the report."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "bad", "note"]
    value: float | None
    text: str
    advice: str = ""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Findings by name, such as `diagnosis["R-hat"].value`. Printing it gives the report."""

    findings: tuple[Finding, ...]

    @classmethod
    def of_parts(cls, parts: Mapping[str, "Diagnosis"]) -> "Diagnosis":
        named = ((label, finding) for label, part in parts.items() for finding in part)
        return cls(tuple(replace(f, name=f"{label}: {f.name}") for label, f in named))

    @property
    def ok(self) -> bool:
        """Whether no check failed. That is evidence of a sound fit, not proof."""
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
