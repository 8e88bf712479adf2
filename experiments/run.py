"""`gpu-receipts run`: Hydra composes the config and keeps its flags; the harness does the rest."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from rich.console import Console

from ..receipts.schema import Receipt
from ..receipts.table import printable, render
from .config import Config
from .errors import InputError
from .families import parse_config
from .harness import Interrupted, run_experiment, succeeded

CONFIGS = "gpu_receipts.conf"


def compose(overrides: Sequence[str]) -> Config[Any]:
    """The typed config for these command-line overrides. Raises InputError."""
    with _short_errors(), hydra.initialize_config_module(CONFIGS, version_base="1.3"):
        return _typed(hydra.compose("config", list(overrides)))


def run(argv: Sequence[str]) -> int:
    statuses = [0]

    @hydra.main(f"pkg://{CONFIGS}", "config", version_base="1.3")
    def job(composed: DictConfig) -> None:
        try:
            receipt, path = run_experiment(_typed(composed))
        except Interrupted as stop:
            show(stop.receipt, stop.path)
            raise
        show(receipt, path)
        statuses.append(0 if succeeded(receipt) else 1)

    before, sys.argv = sys.argv, ["gpu-receipts run", *argv]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, rather than print a traceback and exit with 1
    try:
        with _short_errors():
            job()
    finally:
        sys.argv = before
    return max(statuses)


def show(receipt: Receipt, path: Path) -> None:
    if path.exists():
        Console(width=None if sys.stdout.isatty() else 120).print("", render(receipt))
        print(f"Receipt: {printable(path)}", flush=True)


def _typed(composed: DictConfig) -> Config[Any]:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return parse_config(values)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        options = f" The options are: {', '.join(error.options)}" if error.options else ""
        raise InputError(f"there is no config {error.missing_cfg_file}.{options}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        lines = [line.strip() for line in (str(error) or str(error.__cause__)).splitlines() if line.strip()]
        raise InputError(" ".join(lines[:2]).split(" See https")[0]) from None
