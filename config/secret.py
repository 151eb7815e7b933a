"""Text that must stay out of logs and tracebacks. Pickles name this class, so it may not move."""


class Secret:
    """Shows as asterisks."""

    def __init__(self, text: str) -> None:
        self._text = text

    def get_secret_value(self) -> str:  # As on pydantic's SecretStr, which older pickles hold.
        return self._text

    def __repr__(self) -> str:
        return "**********"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)
