"""Reading settings, writing them down, and showing them without their secrets."""

from tailrace.config.layers import load_settings
from tailrace.config.reader import Reader, describe, help_text
from tailrace.config.record import dump_settings, plain_settings
from tailrace.config.secrets import public_settings, public_value, scrub

__all__ = [
    "Reader",
    "describe",
    "dump_settings",
    "help_text",
    "load_settings",
    "plain_settings",
    "public_settings",
    "public_value",
    "scrub",
]
