"""Turns the command line, and the TOML file that it may name, into a command's settings."""

import argparse
import difflib
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import tyro

from meshwright.data import read_text
from meshwright.errors import UnsupportedError
from meshwright.strategy import Strategy
from meshwright.train.settings import TrainSettings
from meshwright.train.verify import VerifySettings


@dataclass(frozen=True, kw_only=True)
class Train(TrainSettings):
    """Fine-tune a causal language model on plain text."""

    config: Annotated[Path | None, tyro.conf.arg(metavar="FILE.toml")] = None
    """A file with any of these settings, such as seq_len = 256. Flags override it."""


@dataclass(frozen=True, kw_only=True)
class Verify(VerifySettings):
    """Check on CPU ranks that a layout trains a shrunken copy of a model as one process does."""


@dataclass(frozen=True)
class Doctor:
    """Show what this machine offers, and try the kernels and a collective on two ranks."""


def parse(arguments: list[str], *, quiet: bool = False) -> Train | Verify | Doctor:
    """Exits after printing help or a wrong flag, unless `quiet`, which exits without a word."""
    if arguments[:1] == ["train"]:
        # The file's settings go first, as flags: one parser checks both, and the last one wins.
        arguments = ["train", *_config_flags(arguments[1:]), *arguments[1:]]
    return tyro.cli(
        Train | Verify | Doctor,
        prog="meshwright",
        description="Train stock PyTorch and Hugging Face models on any number of devices.",
        args=arguments or ["--help"],
        config=(tyro.conf.OmitArgPrefixes,),
        console_outputs=not quiet,
    )


def _config_flags(arguments: list[str]) -> list[str]:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?", type=Path)
    path = finder.parse_known_args(arguments)[0].config
    if path is None:
        return []
    try:
        table = tomllib.loads(read_text(path.expanduser()))
    except OSError as error:
        raise UnsupportedError(f"Cannot read the config '{path}': {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise UnsupportedError(f"The config '{path}' is not valid TOML: {error}.") from None
    return [_flag(key, value, path) for key, value in table.items()]


def _flag(key: str, value: object, path: Path) -> str:
    types = {field.name: field.type for field in (*fields(TrainSettings), *fields(Strategy))}
    del types["strategy"]
    name = key.replace("-", "_")
    if isinstance(value, dict):
        raise UnsupportedError(
            f"The config '{path}' has a table [{key}]. Put every key at the top level."
        )
    if name not in types:
        close = difflib.get_close_matches(name.lower(), types, n=1)
        advice = f"Did you mean '{close[0]}'?" if close else f"The keys are {', '.join(types)}."
        raise UnsupportedError(f"The config '{path}' has an unknown key '{key}'. {advice}")

    is_switch = types[name] is bool
    if type(value) not in ((bool,) if is_switch else (int, float, str)):
        expected = "true or false" if is_switch else "one number or string"
        raise UnsupportedError(f"The config '{path}' has {key} = {value!r}. Use {expected}.")
    flag = name.replace("_", "-")
    if is_switch:
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"
