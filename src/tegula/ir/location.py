"""Where in the user's Python an op came from, and how a message points there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    file: str = "<unknown>"
    line: int = 0
    column: int = 0  # in characters, from 0
    end_column: int = 0
    function: str = ""
    text: str = ""  # the whole source line
    caller: "Location | None" = None
    library: bool = False  # inside Tegula's own library, where a user does not want to be sent

    def __hash__(self) -> int:
        """Of the numbers alone. Printing a kernel looks up every op's location, with its whole chain of calls."""
        return hash((self.line, self.column, self.caller))

    @property
    def for_user(self) -> "Location":
        """The innermost place in the chain of calls that the user wrote."""
        return self.caller.for_user if self.library and self.caller else self

    def report(self, message: str, advice: str = "") -> str:
        """A message with its place, the source line, carets and the chain of calls."""
        place = self.for_user
        lines = [f"{place.file}:{place.line}:{place.column + 1}: {message}" if place.line else message]
        if source := place.text.strip():
            start = max(place.column - (len(place.text) - len(place.text.lstrip())), 0)
            width = max(min(place.end_column - place.column, len(source) - start), 1)
            lines += [f"    {source}", "    " + " " * start + "^" * width]
        caller = place.caller
        while caller:
            if not caller.library:
                lines.append(f"  called from {caller.file}:{caller.line}, in {caller.function}")
            caller = caller.caller
        return "\n".join([*lines, advice] if advice else lines)

    def __str__(self) -> str:
        return f"{self.for_user.file}:{self.for_user.line}"


UNKNOWN = Location()
