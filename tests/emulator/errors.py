"""The one error that the emulator raises."""


class EmulatorError(Exception):
    """Something that a GPU would refuse, trap on, hang on or might get wrong, or that the emulator does not model."""
