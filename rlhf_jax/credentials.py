"""Keeps credentials out of everything that a run writes, logs or shows to the model.

A credential is recognised by its name (`api_key`), by its form (`sk-...`) or by its place in a URL. Once it
has been recognised, it is hidden wherever else it appears, such as in the message of an exception.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "[hidden]"
_CERTAIN_NAME = re.compile(
    r"((api|access|auth|secret|private|bearer)_?(key|token)|hf_token|client_secret|pass(word|wd|phrase)"
    r"|authorization|cookie|credential)s?_?\d*(\.|$)"
)
# Names that may hold a credential, but may also hold an ordinary value, as in `stop_token="</s>"`.
_POSSIBLE_NAME = re.compile(r"(^|[_.])(key|token|secret|auth|pwd|sig|signature)s?_?\d*(\.|$)")
_ORDINARY_NAME = re.compile(r"(answer|end|stop|eos|bos|pad)_(key|token)|(^|[_.])(revision|commit|sha\d*)$")
_ORDINARY_VALUE = re.compile(r"[A-Z]?[a-z_]*|[\d.]*\.\d*|.{0,7}|[/~].*|.*[\s\\<>\[\](){}|].*", re.DOTALL)
_KEY_LIKE = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{8,}")
_KNOWN_FORMS = re.compile(
    r"(?<![\w/.-])(sk-[\w-]{8,}|(hf|gh[pousr]|gsk)_[A-Za-z0-9]{16,}|github_pat_\w{16,}|xox[abp]-[\w-]{8,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")
_LOGIN = re.compile(r"""(?<=://)[^\s/"']+(?=@)""")
_QUERY = re.compile(r"""(?<=[?&])([\w.-]+)=([^\s&"')]+)""")
_URL_WITH_QUERY = re.compile(r"""/[^\s"'?/]*\?[^\s"')]+""")
_ASSIGNMENT = re.compile(
    r"""(?i)(?<![\w-])([\w-]{0,40}(?:key|token|secret|password|passwd|authorization))"""
    r"""(["']?\s?[:=]\s?["']?)([^\s"',;&)}]+)"""
)
_MIN_LENGTH = 8  # shorter secrets are not searched for in other text, where they may occur by chance

_recognised: set[str] = set()


def names_credential(name: str) -> bool:
    """Whether a field, argument, header or environment variable of this name always holds a secret."""
    return bool(_CERTAIN_NAME.search(_words(name)))


def has_known_form(value: str) -> bool:
    """Whether the value looks like an API key of a well-known service, such as `sk-...` or `hf_...`."""
    return bool(_KNOWN_FORMS.fullmatch(value))


@functools.lru_cache(maxsize=1024)
def is_credential(name: str, value: str) -> bool:
    """Whether `value` as a whole may be a credential, judging by its format and by the field's `name`."""
    if names_credential(name):
        return bool(value)
    is_ordinary = _ORDINARY_NAME.search(_words(name)) or _ORDINARY_VALUE.fullmatch(value)
    return bool(_POSSIBLE_NAME.search(_words(name)) and not is_ordinary) or has_known_form(value)


def _is_surely_credential(name: str, value: str) -> bool:
    """A stricter `is_credential`, for use where wrongly hiding an ordinary value would do harm."""
    is_clear = names_credential(name) or has_known_form(value) or _KEY_LIKE.search(value)
    return is_credential(name, value) and bool(is_clear)


def without_credentials(text: str, name: str = "") -> str:
    """Hides the credentials in `text`, the value of field `name`, and remembers them for `redact`."""
    return _without(_recognised | _exported(), _scrubbed(text, name, is_credential, _remember))


def for_fingerprint(text: str, name: str = "") -> str:
    """Hides unmistakable credentials before hashing, so that a run can resume with a new API key."""
    _scrubbed(text, name, is_credential, _remember)
    return _without(_exported(), _scrubbed(text, name, _is_surely_credential, lambda _: HIDDEN))


def for_record(value: Any, name: str = "") -> Any:
    """Hides credentials, and anything that looks like a random key, in a value for `config.json`."""
    if isinstance(value, Mapping):
        return {key: for_record(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [for_record(item, name) for item in value]
    if isinstance(value, int) and value >= 1000 and names_credential(name):  # a numeric secret, such as a PIN
        return HIDDEN
    if not isinstance(value, str):
        return value
    text = without_credentials(value, name)
    if re.match(r"https?://", text):
        return _RANDOM.sub(HIDDEN, text)
    is_random = re.fullmatch(r"[\w+=-]+", text) and _RANDOM.search(text)
    return HIDDEN if is_random and not _ORDINARY_NAME.search(_words(name)) else text


def redact(text: str) -> str:
    """Hides credentials and URL query values in a message shown to the user or to the language model."""
    text = _without(_recognised | _exported(), _scrubbed(text, "", _is_surely_credential, lambda _: HIDDEN))
    return _URL_WITH_QUERY.sub(lambda url: _QUERY.sub(rf"\1={HIDDEN}", url[0]), text)


def _scrubbed(text: str, name: str, is_secret: Callable[[str, str], bool], hide: Callable[[str], str]) -> str:
    """Replaces each secret in `text` by `hide(secret)`.

    A secret may be the whole text, a URL's login, a key of a known form, or the value in `name=value`.
    """
    if is_secret(name, text):
        return hide(text)

    def in_query(match: re.Match[str]) -> str:
        secret = _POSSIBLE_NAME.search(match[1].lower()) or is_secret(match[1], match[2])
        return f"{match[1]}={hide(match[2])}" if secret else match[0]

    def in_assignment(match: re.Match[str]) -> str:
        return match[1] + match[2] + hide(match[3]) if is_secret(match[1], match[3]) else match[0]

    text = _LOGIN.sub(lambda login: hide(login[0]), text)
    text = _KNOWN_FORMS.sub(lambda key: hide(key[0]), text)
    return _ASSIGNMENT.sub(in_assignment, _QUERY.sub(in_query, text))


def _exported() -> set[str]:
    return {value for variable, value in os.environ.items() if is_credential(variable, value)}


def _without(secrets: set[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_LENGTH:
            text = text.replace(secret, HIDDEN)
    return text


def _words(name: str) -> str:
    """Converts a name to snake case, so that `apiKey` and `API-Key` both become `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w.]", "_", name).lower()


def _remember(secret: str) -> str:
    # For `user:password` or `Bearer key`, also remember the password or key on its own.
    _recognised.update({secret, re.split(r"[: ]", secret)[-1]} - {HIDDEN})
    return HIDDEN
