"""Tells a webhook or a command of a night that went wrong, or of a rollback.

Both are named by environment variables. A webhook's address is a secret, and a command that was
read from a shared folder would let anyone who can write there run it.
"""

import http.client
import json
import os
import shlex
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping

WEBHOOK, COMMAND = "TFX_CONVOY_WEBHOOK", "TFX_CONVOY_ALERT_COMMAND"
_SECONDS = 20
_PAUSES = (0, 1, 4)


def tell(event: str, text: str, facts: Mapping[str, object]) -> None:
    """A failure to tell is printed, and does not hide what there was to tell."""
    # Chat services read <…> as a link or a mention, and `text` may quote a user's data.
    plain = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = json.dumps({"event": event, "text": plain, **facts}).encode()
    for variable, send in ((WEBHOOK, _post), (COMMAND, _call)):
        if (address := os.environ.get(variable)) and (problem := send(address, body)):
            print(f"tfx-convoy: {variable} was not told: {problem}", file=sys.stderr)


def _post(url: str, body: bytes) -> str | None:
    if not url.startswith(("http://", "https://")):
        return "it must begin with https:// or http://"
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=_SECONDS):
                return None
        except (OSError, ValueError, http.client.HTTPException) as error:
            # The error's own text may quote the address.
            problem = f"{type(error).__name__} {getattr(error, 'code', '')}".strip()
    return problem


def _call(command: str, body: bytes) -> str | None:
    try:
        status = subprocess.run(shlex.split(command), input=body, timeout=_SECONDS).returncode
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return getattr(error, "strerror", None) or type(error).__name__
    return f"it ended with status {status}" if status else None
