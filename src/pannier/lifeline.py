"""Keeps a child process from outliving its parent, however the parent ends."""

import os
import threading


def exit_when_input_closes() -> None:
    """From now on, end this process at once when its standard input, a pipe from the parent, is closed."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
