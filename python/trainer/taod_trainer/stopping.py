"""TERM asks a training to save its place and end."""

import signal

_is_asked = False


class Stopped(Exception):
    pass


def listen() -> None:
    signal.signal(signal.SIGTERM, _note)


def is_asked() -> bool:
    return _is_asked


def _note(*_: object) -> None:
    global _is_asked
    _is_asked = True
