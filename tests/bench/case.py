"""One proxy under one kind of traffic."""

from collections.abc import Callable
from dataclasses import dataclass

from stage import Running, Stage
from traffic import Traffic


@dataclass
class Case:
    traffic: Traffic
    command: Callable[[Stage], list[str]]
    tokens: Callable[[Stage, Running], list[str]]
    peer: str = ""
    #: No token is sent twice to one process.
    once: bool = False
    cores: str = "0"
