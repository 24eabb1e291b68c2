"""The base of the classes that a checkpoint may hold."""

from typing import ClassVar


class Record:
    """An object whose attributes are numbers, text, arrays, Records, or lists and tuples of them."""

    subclasses: ClassVar[dict[str, type[Record]]] = {}

    def __init_subclass__(cls) -> None:
        Record.subclasses[cls.__name__] = cls
