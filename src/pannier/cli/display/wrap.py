"""Word wrap for text that arrives in pieces."""

from pannier.cli.display.terminal import width


class Wrapper:
    """Holds the word in hand back until it ends, so no cursor has to move back."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._column = 0
        self._gap = ""
        self._word = ""

    def feed(self, text: str) -> str:
        ready = []
        for char in text:
            if char == "\n":
                ready.append(self.flush() + char)
                self._column, self._gap = 0, ""
            elif char in " \t":
                ready.append(self.flush())
                self._gap += char
            else:
                self._word += char
                # Scripts of wide characters have no spaces, and break anywhere.
                if width(char) == 2 or len(self._word) >= self._columns:
                    ready.append(self.flush())
        return "".join(ready)

    def flush(self) -> str:
        gap, word = self._gap, self._word
        if not word:
            return ""
        self._gap = self._word = ""
        start = len((" " * self._column + gap).expandtabs())
        if self._column and start + width(word) > self._columns:
            gap, start = "\n", 0
        self._column = start + width(word)
        return gap + word
