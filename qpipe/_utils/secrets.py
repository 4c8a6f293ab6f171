"""Removes secrets from text before it is printed, stored or logged."""

import html
import json
import os
import re
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

MASK = "***"

# A shorter value occurs in ordinary text by chance, so replacing it garbles more than it protects.
_MIN_CREDENTIAL_LENGTH = 4
# The same trade-off for a value that only may be a secret.
_MIN_SECRET_LENGTH = 8
_MAX_PATH_LENGTH = 4096

_CREDENTIAL_WORDS = r"\w*token|\w*secret|\w*passw(?:or)?d|passphrase|(?:api|access|secret)_?key"
_CREDENTIAL_SETTING = re.compile(rf"(?:{_CREDENTIAL_WORDS})$", re.IGNORECASE)
_CREDENTIAL_VARIABLE = re.compile(
    rf"(?:^|_)(?:{_CREDENTIAL_WORDS}|pass|key|credentials?|auth|pat)(?:$|_)", re.IGNORECASE
)
# The password ends at the last "@", and may hold an unescaped "/". Digits before a "/" are a port, not a password.
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)(?!\d+/|\$\{)((?:(?!://)[^\s\"])+)(?=@)")
_URL_TOKEN = re.compile(r"(https?://)(?!\$\{)([^/:@\s\"]+)(?=@)", re.IGNORECASE)
_URL_PARAMETER = re.compile(
    r"([?&;](?:[\w.-]*(?:token|secret|password|passwd|pwd|signature|credential|key)|sig|auth)=)"
    r"(?!\$\{)([^&;#\s\"'<>\\]+)",
    re.IGNORECASE,
)
_URL_PATTERNS = (_URL_PASSWORD, _URL_TOKEN, _URL_PARAMETER)
_WORD = re.compile(r"[^\s\"'(),:]*")

# Each maps a secret to its replacement.
_credentials: dict[str, str] = {}
_other_environment_values: dict[str, str] = {}


def redact_secrets(text: str) -> str:
    """Return `text` without credentials, and without the environment values that the configuration reads.

    Such a value may be a secret whatever its name, so it becomes `${oc.env:NAME}`. Paths, numbers and short values
    are not replaced.

    Args:
        text: Plain text, or JSON. Secrets are also found in their escaped forms.
    """
    return _replace_secrets(text, _other_environment_values | _get_credentials())


def redact_credentials(text: str) -> str:
    """Return `text` without the values that are known to be secrets.

    These are the passwords and tokens of URLs, and the variables and settings whose names say so. Use this for text
    that the user asked to have recorded, such as a tag, and `redact_secrets` for all other text.
    """
    return _replace_secrets(text, _get_credentials())


def has_masked_credential(text: str) -> bool:
    """Return whether `text` holds a URL whose password or token redaction has replaced by `***`."""
    return any(match[2] == MASK for pattern in _URL_PATTERNS for match in pattern.finditer(text))


def is_credential_setting(name: str) -> bool:
    """Return whether a setting's `name` says that its value is a credential."""
    return _CREDENTIAL_SETTING.search(name) is not None


def register_environment_variable(name: str) -> None:
    """Make `redact_secrets` replace the value of the variable `name`, which the configuration reads."""
    value = os.environ.get(name, "")
    register_url_credentials(value)
    if len(value) < _MIN_CREDENTIAL_LENGTH or _is_path(value):
        return
    if _CREDENTIAL_VARIABLE.search(name):
        _credentials[value] = _format_interpolation(name)
    elif len(value) >= _MIN_SECRET_LENGTH and not re.fullmatch(r"[+-]?[\d.]{1,12}([eE][+-]?\d{1,3})?", value):
        _other_environment_values[value] = _format_interpolation(name)


def register_setting(name: str, value: str) -> None:
    """Register the credentials in a setting's `value`: all of it if `name` says that it is one, or those of URLs."""
    register_url_credentials(value)
    is_literal = "${" not in value
    if is_literal and len(value) >= _MIN_SECRET_LENGTH and is_credential_setting(name) and not _is_path(value):
        _credentials.setdefault(value, MASK)


def register_url_credentials(text: str) -> None:
    """Make redaction replace the passwords and tokens of the URLs in `text` outside those URLs too."""
    if "://" not in text:
        return
    for pattern in _URL_PATTERNS:
        for match in pattern.finditer(text):
            # A plain word, as in postgres:postgres@host, is masked only in its URL: elsewhere it is ordinary text.
            is_plain_word = match[2].isalpha() and match[2].islower() and len(match[2]) < 2 * _MIN_SECRET_LENGTH
            if len(match[2]) >= _MIN_SECRET_LENGTH and not is_plain_word:
                _credentials.setdefault(unquote(match[2]), MASK)


def _get_credentials() -> dict[str, str]:
    """Return the registered credentials and those in the environment, which libraries read by themselves."""
    credentials = {
        value: _format_interpolation(name)
        for name, value in os.environ.items()
        if len(value) >= _MIN_SECRET_LENGTH and _CREDENTIAL_VARIABLE.search(name) and not _is_path(value)
    }
    return _credentials | credentials


def _replace_secrets(text: str, replacements: dict[str, str]) -> str:
    for secret in sorted(replacements, key=len, reverse=True):
        spellings = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], html.escape(secret)}
        spellings.add(quote(secret, safe="", errors="replace"))
        spellings.add(quote_plus(secret, errors="replace"))
        for spelling in sorted(spellings, key=len, reverse=True):
            text = _replace_spelling(text, spelling, replacements[secret])
    if "://" in text:
        for pattern in _URL_PATTERNS:
            text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def _replace_spelling(text: str, spelling: str, replacement: str) -> str:
    if spelling not in text:
        return text
    pattern = re.escape(spelling)
    if len(spelling) < _MIN_SECRET_LENGTH:  # not inside a longer word or number
        pattern = rf"(?<![\w.]){pattern}(?!\w)"
    return re.sub(pattern, lambda match: match[0] if _is_inside_existing_path(match) else replacement, text)


def _is_inside_existing_path(match: re.Match[str]) -> bool:
    """Return whether the match is part of the absolute path of a file, which must stay usable."""
    reversed_prefix = match.string[max(0, match.start() - _MAX_PATH_LENGTH) : match.start()][::-1]
    prefix = _WORD.findall(reversed_prefix)[0][::-1]
    suffix = _WORD.findall(match.string, match.end(), match.end() + _MAX_PATH_LENGTH)[0]
    path = Path(prefix + match[0] + suffix)
    return path.is_absolute() and path.exists()


def _is_path(value: str) -> bool:
    """Return whether `value` names an existing file, or a new one below an existing directory other than the root."""
    try:
        path = Path(value).expanduser()
    except RuntimeError:
        return False
    return path.exists() or any(parent.name and parent.is_dir() for parent in path.parents)


def _format_interpolation(name: str) -> str:
    return f"${{oc.env:{name}}}"
