"""The secret that lets a machine join."""

import os
import re
import secrets
from pathlib import Path

from pannier.errors import PannierError
from pannier.private_files import make_private_folder, write_private
from pannier.variables import unquoted

VARIABLE = "PANNIER_CLUSTER_TOKEN"


def of_head(state_dir: Path) -> str:
    """The one in the environment, or else one that is made once, so that nodes can join a restarted head."""
    if os.environ.get(VARIABLE):
        return given(None)
    path = state_dir / "cluster-token"
    if not path.exists():
        make_private_folder(state_dir)
        write_private(path, secrets.token_hex(32).encode())
    return given(path)


def given(path: Path | None) -> str:
    """The one in a file, or else in the environment."""
    text = path.read_text("utf-8-sig", "replace") if path else os.environ.get(VARIABLE, "")
    if not (path or text):
        raise PannierError(f"joining needs the token that `pannier cluster token` prints on the head; set {VARIABLE}")
    if not re.fullmatch(r"[!-~]{32,1024}", token := unquoted(text.strip())):
        raise PannierError(
            f"{path or VARIABLE} holds no token, which is one word of 32 or more ASCII characters, in UTF-8; "
            "`pannier cluster token` prints it on the head"
        )
    return token
