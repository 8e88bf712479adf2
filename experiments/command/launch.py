"""From an arm's settings to the exact command. What `described` shows is what runs: both come from `command_of`."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.errors import InputError

if TYPE_CHECKING:
    from .settings import CommandConfig

EXAMPLES = Path(__file__).parents[2] / "examples"
PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|\{(\w+)\}")
# Braces inside code or JSON are the program's own. A word of this shape is a placeholder, known or not.
MEANT_AS_ONE = re.compile(r"(?:[-\w.]+=)?\{([A-Za-z_]\w*)\}(?:/.*)?")


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    env: dict[str, str]
    """Added to the user's environment."""
    output_files: list[Path]


def command_of(config: "CommandConfig", name: str, scratch: str = "{scratch}") -> Launch:
    """Raises InputError for a placeholder that has no value."""
    arm = config.arm[name]
    values = {"python": sys.executable, "examples": str(EXAMPLES), "scratch": scratch, "steps": str(config.steps)}
    values |= {key: os.path.expanduser(path) for key, path in config.inputs.items() if path}  # noqa: PTH111
    unset = {key for key, path in config.inputs.items() if path is None}

    def lacking(word: str) -> list[str]:
        return [found[2] for found in PLACEHOLDER.finditer(word) if found[2] in unset]

    def filled(word: str) -> str:
        if missing := lacking(word):
            raise InputError(f"arm.{name} needs inputs.{missing[0]}=FILE")
        if (meant := MEANT_AS_ONE.fullmatch(word)) and meant[1] not in values:
            raise InputError(
                f"arm.{name}: there is no placeholder {{{meant[1]}}}. Add +inputs.{meant[1]}=FILE, use one of "
                f"{', '.join(values)}, or double the braces to pass them on"
            )
        return PLACEHOLDER.sub(lambda found: found[1] or values.get(found[2], found[0]), word)

    argv = list(map(filled, arm.argv))
    for key, value in arm.options.items():
        flag = key if key.startswith("-") else f"--{key}"
        if value is True:
            argv.append(flag)
        elif isinstance(value, str) and not lacking(value):
            argv += [flag, filled(value)]
    env = {
        key: filled(value) if isinstance(value, str) else str(value).lower()
        for key, value in arm.env.items()
        if value is not None
    }
    return Launch(argv, env, [Path(filled(path)) for path in arm.output_files or ()])


def described(config: "CommandConfig") -> list[str]:
    """One line for each arm, quoted as a shell would need it."""
    lines = []
    for name in config.arms:
        launch = command_of(config, name)
        variables = [f"{shlex.quote(key)}={shlex.quote(value)}" for key, value in launch.env.items()]
        files = f"  (then hashes {shlex.join(map(str, launch.output_files))})" if launch.output_files else ""
        lines.append(f"{name}: {' '.join([*variables, shlex.join(launch.argv)])}{files}")
    return lines


def check_program(name: str, launch: Launch) -> None:
    program = launch.argv[0]
    if shutil.which(program, path=launch.env.get("PATH")):
        return
    if Path(program).is_file():
        hint = f"write ./{program}" if os.access(program, os.X_OK) else "put its interpreter first, or chmod +x it"
    else:
        hint = "each argument is an item of its own" if " " in program else "it is neither a file nor on PATH"
    raise InputError(f"arm.{name}: cannot run {program!r}: {hint}")
