"""What makes a run the same run, and so what a resume may not change."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine import files, log
from engine.errors import UserError
from engine.settings import dashed

_LENGTH = ("epochs", "max_steps")
_STARTS = ("init_from", "resume_from")


def mismatch(problem: str, remedy: str, is_allowed: bool) -> None:
    """Refuse to use trained weights otherwise than they were trained. If the user has allowed it, warn."""
    if not is_allowed:
        raise UserError(f"{problem}: {remedy}, or give --allow-mismatch")
    log.warn(problem)


@dataclass(frozen=True)
class Identity:
    """A run's description. `config.identify` makes one from a recipe's flags.

    A *fingerprint* is a short digest of something's content, so that it is recognised at another path.
    """

    total_steps: int
    settings: Mapping[str, Any] = field(default_factory=dict)  # JSON, which is saved with the run
    fixed: Collection[str] = ()  # the settings that may not change
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # of what may not change, such as the data
    dev: Mapping[str, str] = field(default_factory=dict)  # the dev sets' fingerprints
    evaluation_settings: Collection[str] = ()  # the settings that affect evaluation
    project: str = "zeroloop"  # for the trackers
    recipe: str | None = None  # its text

    @property
    def evaluation_digest(self) -> str:
        """Two evaluations can be compared only if this is the same for both."""
        return files.digest(self.dev, {name: self.settings[name] for name in self.evaluation_settings})

    def lengthens(self, manifest: Mapping[str, Any]) -> bool:
        """Whether this gives more steps to the finished run that wrote `manifest`."""
        planned = manifest["settings"]["total_steps"]
        is_finished = manifest["ended"] or manifest["step"] == planned
        return is_finished and self.total_steps > planned

    def changed_contents(self, manifest: Mapping[str, Any], names: Collection[str]) -> list[str]:
        """A line for each of the named fingerprints that is not what the checkpoint has."""
        old = manifest.get("fingerprints", {})
        changed = [name for name in names if name in old and old[name] != self.fingerprints.get(name)]
        return [f"the {name} was {old[name]}, is {self.fingerprints.get(name)}" for name in changed]

    def changes_from(self, manifest: Mapping[str, Any]) -> list[str]:
        """A line for each reason why this can't resume the run that wrote `manifest`."""
        old = manifest["settings"]
        fixed = [name for name in self.fixed if name in old]
        if self.lengthens(manifest):
            fixed = [name for name in fixed if name not in _LENGTH]
        changed = [name for name in fixed if old[name] != self.settings[name]]
        for name in _STARTS:  # they need not exist any more, but can't become others
            if self.settings.get(name) and os.path.abspath(self.settings[name]) != old.get(name):
                changed.append(name)
        lines = [f"{dashed(name)} was {old.get(name)}, is {self.settings[name]}" for name in changed]
        return lines + self.changed_contents(manifest, self.fingerprints)
