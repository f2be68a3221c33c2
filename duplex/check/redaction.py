"""A report is for sharing, so it shows only those texts of a config that are known to be safe."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from duplex.config.schema import Config

HIDDEN = "<hidden>"
_SAFE_KEY = re.compile(
    r"(.*_)?(kind|model|device|dtype|quantization|process|edges|voices?|languages?|size|detection"
    r"|level|eagerness|encoding|choice|format)|file|architecture|sub_config|task_type"
)
_SECRET_NAME = re.compile(r"key|secret|token|passw|auth|credential", re.IGNORECASE)
_URL = re.compile(r"(\w+://)(?:([^/\s]*)@)?([^/?#\s]*)([^?#\s]*)([?#][^\s\"']*)?")
_USUAL_PATHS = ("", "/", "/v1", "/v1/")
# A shorter text is too likely to be an ordinary word, unless its name says that it is a secret.
_MIN_CHARS, _MIN_SECRET_CHARS = 12, 4


class Redaction:
    """A `Redaction` has the config as it may be shown, and takes what it hides out of any text."""

    def __init__(self, config: Config) -> None:
        self._secrets = {
            value.strip()
            for name, value in os.environ.items()
            if _SECRET_NAME.search(name) and len(value.strip()) >= 2 * _MIN_SECRET_CHARS
        }
        tables = self._shown(msgspec.to_builtins(config, enc_hook=str), "")
        self.config: dict[str, Any] = {
            name: tables[name] for name in ("server", "session", "turns", "playback", "lead")
        } | {"pipeline": tables["pipeline"], "stages": tables["stages"]}
        self.config["session"]["tools"] = len(config.session.tools)

    def __call__(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        text = _URL.sub(lambda url: url[1] + url[3] + url[4], text)
        home = str(Path.home())
        return text.replace(f"{home}/", "~/") if home != "/" else text

    def _shown(self, value: object, key: str) -> Any:
        match value:
            case dict():
                is_variables = key.endswith("_env")
                return {
                    k: self._shown(v, key if is_variables else str(k)) for k, v in value.items()
                }
            case list() | tuple():
                return [self._shown(each, key) for each in value]
            case str() if url := _URL.fullmatch(value):
                path = "" if url[4] in _USUAL_PATHS else url[4]
                password = (url[2] or "").rpartition(":")[2]
                self._hide(
                    password, unquote(password), path, *re.findall(r"=([^&]+)", url[5] or "")
                )
                return url[1] + url[3] + (f"/{HIDDEN}" if path else url[4])
            case str() if key.endswith("_env"):
                self._hide(os.environ.get(value, "").strip())
                # A key that was put here by mistake is not spelt like a variable.
                return value if re.fullmatch(r"[A-Z_][A-Z0-9_]*|", value) else self._hide(value)
            case str() if value and not _SAFE_KEY.fullmatch(key):
                is_secret = _SECRET_NAME.search(key) or len(value) >= _MIN_CHARS
                return self._hide(value) if is_secret else HIDDEN
        return value

    def _hide(self, *secrets: str) -> str:
        self._secrets |= {each for each in secrets if len(each) >= _MIN_SECRET_CHARS}
        return HIDDEN
