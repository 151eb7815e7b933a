"""A command line without its secrets. Pure. In doubt it masks."""

import re
import shlex
from collections.abc import Mapping, Sequence

MASK = "***"

_PLAIN_MASK = "_M_A_S_K_"  # In its place until the arguments are quoted, as it needs no quotes.
_SHORTEST_IN_ENVIRONMENT = 8  # A shorter value, such as "1" or "true", would turn up by chance.

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_ANYWHERE = re.compile(r"secret|passw(or)?d|passphrase|credential|api_?key|authorization")
# Only as the last word: `--hf-token` is a secret, and `--token-budget` is none.
_SECRET_AT_END = re.compile(
    r"(\w*token|(access|private|auth)?key|pass|pwd?|pat|auth|creds|cookie|webhook|sig(nature)?)"
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
# NAME=VALUE, "NAME": "VALUE" or --NAME VALUE inside an argument: a URL's query, JSON, or code.
_NAMED = re.compile(rf"""{_NAME}(\\?["']?\s*[=:]\s*|(?<=\w)\s+(?!-))""")
_VALUE = re.compile(r"""(?i:bearer |basic )?("(\\.|[^"\\])*"|'[^']*'|[^\s&]+)""")
_SETTING = re.compile(r"[-+~]*(?P<name>[\w.@/-]+)=")
_FLAG = re.compile(r"(-+|(?=[A-Z_.]+$))(?P<name>[\w.-]+)")  # Or a name as yacs takes it.
_LOGIN = re.compile(r"(?<=://)\S*(?=@)")  # Up to the last `@`, which a password may hold too.
_KNOWN_FORM = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_|AIza)[\w-]{20,}"
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|\beyJ[\w-]+\.[\w-]+\.[\w-]*"
    r"|(?<=[Bb]earer )[\w.~+/=-]+"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
)


def masked_command(arguments: Sequence[str], environ: Mapping[str, str]) -> str:
    """As a shell would take it. The value of a variable with a secret's name is masked anywhere."""
    known = [
        value
        for name, value in environ.items()
        if len(value) >= _SHORTEST_IN_ENVIRONMENT and not name.endswith("PWD") and _is_secret(name)
    ]
    known.sort(key=len, reverse=True)
    masked = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag = _FLAG.fullmatch(before)
        is_value = flag and _is_secret(flag["name"]) and not argument.startswith("--")
        masked.append(_PLAIN_MASK if is_value else _masked(argument, known))
    return shlex.join(masked).replace(_PLAIN_MASK, MASK)


def _masked(argument: str, known: Sequence[str]) -> str:
    if (setting := _SETTING.match(argument)) and _is_secret(setting["name"]):
        return setting[0] + _PLAIN_MASK
    for secret in known:
        argument = argument.replace(secret, _PLAIN_MASK)
    argument = _KNOWN_FORM.sub(_PLAIN_MASK, _LOGIN.sub(_PLAIN_MASK, argument))
    kept: list[str] = []
    done = 0
    for named in _NAMED.finditer(argument):
        is_setting = named["name"].startswith("-") or not named[2].isspace()
        is_secret = is_setting and named.start() >= done and _is_secret(named["name"])
        if is_secret and (value := _VALUE.match(argument, named.end())):
            kept += argument[done : named.end()], _PLAIN_MASK
            done = value.end()
    return "".join(kept) + argument[done:]


def _is_secret(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words:
        return False
    return bool(_SECRET_ANYWHERE.search("_".join(words)) or _SECRET_AT_END.fullmatch(words[-1]))
