"""What a part is given."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.sizes import MEASUREMENT, REHEARSAL, Model, Sizes


class CheckFailed(Exception):
    """The product is at fault, and the message says how."""


@dataclass
class Context:
    folder: Path  # shared by the parts, and removed after the last
    is_rehearsal: bool
    findings_path: Path
    findings: dict[str, Any] = field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        return REHEARSAL if self.is_rehearsal else MEASUREMENT

    def model(self, name: str) -> Model:
        return next(model for model in (*self.sizes.models, *self.sizes.parity_models) if model.name == name)

    def record(self, **findings: Any) -> None:
        """Saved at once, so that they outlive a crash or a time limit."""
        self.findings |= findings
        write_json(self.findings_path, self.findings)


def write_json(path: Path, value: object) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(value, indent=2) + "\n")
    draft.replace(path)
