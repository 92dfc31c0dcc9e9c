"""What the commands share: Hydra composes the keys, the options validate them, and mistakes end in a short message."""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import hydra
import pydantic
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ivector_torch.errors import InputError, printable

_PACKAGE = Path(__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
_TEXT_KEYS = ("out", "model", "cache", "scores", "apply", "speakers", "name", "remove", "enroll", "test", "kaldi")


def run_command(name: str, about: str | None, schema: Any, job: Callable[[Any], None]) -> None:
    """Run `job` on the command line's keys, as an instance of the option set `schema`."""
    register_defaults(name, schema, about or "")
    _check_quoting(sys.argv[1:])
    _check_choices(sys.argv[1:])
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    def main(keys: DictConfig) -> None:
        try:
            job(validate(schema, _for_this_job(keys)))
        except (InputError, OSError, OmegaConfBaseException) as error:
            _fail(str(error))
        except KeyboardInterrupt:
            _fail("interrupted", 130)

    hydra.main(str(CONF), name, version_base="1.3")(main)()


def register_defaults(name: str, schema: Any, about: str = "") -> None:
    """The options hold the defaults, so the YAML files hold only differences."""
    OmegaConf.register_new_resolver("sweep_folder", lambda out, now: str(out or f"runs/{now}"), replace=True)
    node = dataclasses.asdict(schema()) | {"hydra": {"help": {"header": about}, "job": {"name": name}}}
    ConfigStore.instance().store(f"{name}_defaults", node)


def validate(schema: Any, keys: Any) -> Any:
    try:
        return schema(**keys)
    except pydantic.ValidationError as error:
        raise InputError("\n".join(map(_describe, error.errors()))) from None


def chosen_keys() -> set[str]:
    """The keys and groups named on the command line."""
    return {override.partition("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task}


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "unexpected_keyword_argument":
        return f"{key}: there is no such key; --help lists them"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    return f"{key}={problem['input']}: {problem['msg']}"


def _for_this_job(keys: DictConfig) -> Any:
    """In a sweep, each job gets a numbered folder under `out`, and all share one cache."""
    values: Any = OmegaConf.to_container(keys, resolve=True)
    settings = HydraConfig.get()
    if settings.mode == RunMode.MULTIRUN and "out" in values:
        print(f"\nJob {settings.job.num}: {' '.join(settings.overrides.task)}")
        values["out"] = settings.runtime.output_dir
        if "cache" in values:
            values["cache"] = values["cache"] or str(Path(settings.sweep.dir, "cache"))
    return values


def _check_quoting(arguments: list[str]) -> None:
    """Hydra's grammar refuses many paths, and reads others as numbers or as a sweep."""
    parser, sweeping = OverridesParser.create(), bool({"-m", "--multirun"} & set(arguments))
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument.startswith("-") or not equals:
            continue
        try:
            override = parser.parse_overrides([argument])[0]
            if override.is_sweep_override():
                understood = sweeping or "hydra.mode=MULTIRUN" in arguments
            else:
                is_path = key in _TEXT_KEYS or key.startswith("data.")
                understood = not (
                    is_path and isinstance(override.value(), int | float) and str(override.value()) != value
                )
        except HydraException:
            understood = False
        if not understood:
            _fail(
                f"Hydra cannot read {argument!r} as it is. A value with =, #, commas, brackets or non-ASCII letters "
                f"needs inner quotes: \"{key}='{value}'\". A sweep needs -m"
            )


def _check_choices(arguments: list[str]) -> None:
    """Hydra answers a wrong choice with a page of search paths."""
    for group in (folder for folder in CONF.iterdir() if folder.is_dir()):
        choices = sorted(path.stem for path in group.glob("*.yaml"))
        for key, _, value in (argument.partition("=") for argument in arguments):
            if key.lstrip("+") == group.name and value.isidentifier() and value not in (*choices, "null"):
                _fail(f"{key}={value}: choose from {', '.join(choices)}")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    raise SystemExit(status)
