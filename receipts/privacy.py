"""Take what identifies a person or a machine out of text that goes into a receipt."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Callable
from typing import Any

SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|API_?KEY|ACCESS_KEY|_KEY$|AUTH", re.IGNORECASE)
PLACEHOLDER = re.compile(r"<(path|secret|url|address|host|user)>")
_ROOT = r"(?:[A-Za-z]:[\\/]|\\\\|~[\w.-]*/|\.\.?/|/)"
_REST = r"[^\s'\",;)]*"
_EXTENSION = r"\.[a-z]{1,11}(?![\w-])"
PATTERNS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\b[a-zA-Z][a-zA-Z0-9+]{1,15}://[^\s'\"]+", "<url>"),
        (r"\b(?:hf_|ghp_|github_pat_|sk-|wandb_v1_)[\w-]{16,}|\bAKIA[A-Z0-9]{16}\b|\bBearer \S+", "<secret>"),
        (r"\b[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}\b", "<address>"),
        (rf"(['\"]){_ROOT}[^'\"\n]*\1", r"\1<path>\1"),
        # A name may hold spaces, so a path runs on over up to four words if a separator or an extension follows.
        (
            rf"(?:(?<![\w>)\]/.])|(?<=\s-[IL])){_ROOT}[\w.@+~-]{_REST}"
            rf"(?:(?: [\w.()-]{{1,64}}){{1,4}}(?:[\\/]{_REST}|{_EXTENSION}))*",
            "<path>",
        ),
        (rf"(?<![\w./\\-])(?:[\w.-]{{1,64}}[\\/]){{1,16}}[\w.-]{{1,64}}{_EXTENSION}", "<path>"),
        (r"\b(host(?:name)?=)(['\"]?)[\w.-]+", r"\1\2<host>"),
        (r"(?<![\w.-])(?:[\w-]{1,64}\.){1,8}(?!(?:py|cpp|cc|cu|cuh|cl|hpp):)[a-z]{2,24}:\d{2,5}\b", "<address>"),
        (r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?::\d+)?(?!\w|\.\d)", "<address>"),
        (
            r"(?i)(?<![\w:])(?:(?:[\da-f]{1,4}:){5,7}|(?:[\da-f]{1,4}:){1,6}:(?:[\da-f]{1,4}:){0,5})[\da-f]{1,4}\b",
            "<address>",
        ),
    )
]


def scrub(text: str) -> str:
    """Replace paths, addresses, credentials, and this machine's host and user names by placeholders."""
    for name, value in os.environ.items():
        if len(value) >= 8 and SECRET_NAME.search(name):
            text = text.replace(value, "<secret>")
    for pattern, replacement in PATTERNS:
        text = pattern.sub(replacement, text)
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, replacement in names.items():
        if name:
            text = re.sub(rf"(?<![\w<-]){re.escape(name)}(?![\w-])(?:\.[\w-]+)*", replacement, text)
    return text


def scrub_values(value: Any, clean: Callable[[str], str] = scrub) -> Any:
    """`clean` applied to every string in a JSON value, keys aside."""
    if isinstance(value, dict):
        return {key: scrub_values(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub_values(item, clean) for item in value]
    return clean(value) if isinstance(value, str) else value


def scrub_path(text: str) -> str:
    """A setting as it is, unless the whole of it is a path from outside the current folder."""
    return "<path>" if re.match(_ROOT, text) else text
