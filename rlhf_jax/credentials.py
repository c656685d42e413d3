"""Keeps credentials out of everything that a run writes, logs or shows to the model."""

import os
import re

HIDDEN = "[hidden]"
_NAME = re.compile(
    r"(?i)(^|[^a-z])(api_?key|key|token|secret|password|passwd|credentials?|auth|authorization)$"
)
_URL = re.compile(r"""(?P<scheme>\b[a-z][a-z0-9+.-]{0,15}://)(?P<login>[^\s/"']+@)?(?P<rest>[^\s"'?]*)""")
_QUERY = re.compile(r"""(?<=[?&])([\w.-]+=)[^\s&"')]+""")
_MIN_LENGTH = 8  # a shorter value of an environment variable may well be an ordinary word


def names_credential(name: str) -> bool:
    """Whether a field, argument or environment variable of this name is likely to hold a credential."""
    return bool(_NAME.search(name))


def redact(text: str) -> str:
    """Hides the logins and query values of URLs, and the credentials that the environment holds."""
    for name, value in os.environ.items():
        if names_credential(name) and len(value) >= _MIN_LENGTH:
            text = text.replace(value, HIDDEN)
    text = _URL.sub(lambda url: url["scheme"] + (f"{HIDDEN}@" if url["login"] else "") + url["rest"], text)
    return _QUERY.sub(rf"\1{HIDDEN}", text)
