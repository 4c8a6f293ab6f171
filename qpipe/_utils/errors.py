"""The errors that qpipe raises on purpose, and the wording that they share."""

from collections.abc import Iterable
from difflib import get_close_matches

from qpipe._utils.secrets import redact_secrets

_MAX_LISTED_CHOICE_COUNT = 20  # a longer list buries the rest of the message


class QpipeError(Exception):
    """A failure whose message names its cause, so it is shown without a traceback. The message holds no secrets."""

    def __str__(self) -> str:
        return redact_secrets(super().__str__())


class BudgetError(QpipeError):
    """A latency that no pruned model reaches."""


class ConfigError(QpipeError):
    """Every problem of a configuration."""

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(redact_secrets(problem) for problem in problems)
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n  - ".join(["The configuration cannot run:", *self.problems])


def format_suggestion(name: object, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `name`, or lists `choices` if none is near."""
    sorted_choices = sorted(choices)
    if not sorted_choices:
        return ""
    matches = get_close_matches(str(name), sorted_choices, n=1)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    listed_choices = sorted_choices[:_MAX_LISTED_CHOICE_COUNT]
    if len(sorted_choices) > _MAX_LISTED_CHOICE_COUNT:
        listed_choices.append("...")
    return f"Choose from: {', '.join(listed_choices)}."
