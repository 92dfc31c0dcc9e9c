"""The command line: Hydra composes the keys, the options validate them, and mistakes end in a short message."""

import dataclasses
import difflib
import inspect
import itertools
import json
import os
import re
import sys
import textwrap
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from ivector_torch.commands.outputs import short_errors
from ivector_torch.commands.sweep import run_sweep_job
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import CONF, validate
from ivector_torch.io.atomic import new_run_folder

_KEY_WIDTH, _PAGE_WIDTH = 36, 120
_CONFIG_FLAGS = {"--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"}
_GROUPS = {  # as they are typed: those with a + are not in the defaults list of conf/train.yaml
    "+adapt": "how to adapt, or a list of stages",
    "+recipe": "a whole other system in place of the default",
    **{name: f"a set of the {name}.* keys" for name in ("system", "frontend", "backend", "norm")},
}


def run_command(name: str, command: Any) -> None:
    """Run a command's module on the keys of the command line."""
    schema, run = command.Config, command.run
    if {"--help", "-h"} & set(sys.argv[1:]):
        print(help_text(command.__doc__, schema))
        return
    register_defaults(name, schema)
    sweeps = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(sys.argv[1:]))
    sys.argv[1:] = [_with_text_quoted(schema, argument, sweeps) for argument in sys.argv[1:]]
    with short_errors():
        _check_arguments(schema, sys.argv[1:], sweeps, example=command.__doc__.splitlines()[2])

    def run_on(values: dict[str, Any]) -> Any:
        config = validate(schema, values)
        return run(config, _chosen_keys(name, schema)) if name == "train" and config.model else run(config)

    def run_job(keys: DictConfig) -> None:
        """A launcher pickles this, and calls it in another process."""
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        with short_errors():
            values: Any = OmegaConf.to_container(keys, resolve=True)
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                run_sweep_job(values, run_on)
            else:
                run_on(values)

    hydra.main(str(CONF), name, version_base="1.3")(run_job)()


def register_defaults(name: str, schema: Any, defaults: dict[str, Any] | None = None) -> None:
    """The options hold the defaults, so the YAML files hold only differences."""
    # Hydra hands the resolvers' cache to each job of a sweep, so all get the same new folder.
    OmegaConf.register_new_resolver("sweep_folder", _sweep_folder, replace=True, use_cache=True)
    defaults = defaults or dataclasses.asdict(schema())
    ConfigStore.instance().store(f"{name}_defaults", defaults | {"hydra": {"job": {"name": name}}})


def _sweep_folder(out: object) -> str:
    return str(Path(str(out)).expanduser() if out else new_run_folder())


def _chosen_keys(name: str, schema: Any) -> set[str]:
    """The keys and groups that the user set, on the command line or in YAML: those that need no default."""
    from ivector_torch.training.recipe import flattened, nested  # `evaluate` starts without torch

    settings = HydraConfig.get()
    register_defaults(name, schema, nested(dict.fromkeys(flattened(dataclasses.asdict(schema())), MISSING)))
    overrides = [*settings.overrides.hydra, *settings.overrides.task]
    keys: Any = OmegaConf.to_container(hydra.compose(settings.job.config_name, overrides))
    register_defaults(name, schema)
    groups = {group.partition("@")[0] for group, choice in settings.runtime.choices.items() if choice}
    return groups | {key for key, value in flattened(keys).items() if value != MISSING}


def help_text(about: str, schema: Any) -> str:
    lines = [about.strip()]
    for title, keys in keys_by_use(about, schema).items():
        lines += ["", f"{title}:"]
        for key, default, meaning in keys:
            shown = f"  {key}={default}  ".ljust(_KEY_WIDTH)
            lines += textwrap.wrap(meaning, _PAGE_WIDTH, initial_indent=shown, subsequent_indent=" " * _KEY_WIDTH)
    return "\n".join([*lines, "", "--cfg job shows what a command line composes, and -m runs a sweep."])


def keys_by_use(about: str, schema: Any) -> dict[str, list[tuple[str, str, str]]]:
    """Keys and groups with their defaults and meanings. Those that most people need are the ones in the examples."""
    rows = {}
    for group, meaning in _groups_of(schema).items():
        choices = sorted(path.stem for path in (CONF / group.lstrip("+")).glob("*.yaml"))
        rows[group] = group, "NAME", f"{meaning}: {', '.join(choices)}"
    rows |= {row[0]: row for row in explained_keys(schema())}
    common = [rows.pop(key) for key in dict.fromkeys(re.findall(r"[\s\"]([\w.+]+)=", about))]
    return {"Common keys, with their defaults": common, "Other keys": list(rows.values())}


def explained_keys(options: Any, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each key, its value as it is typed, and the comment above its field or after it."""
    source = "".join(inspect.getsource(cls) for cls in type(options).__mro__ if dataclasses.is_dataclass(cls))
    for field in dataclasses.fields(options):
        if dataclasses.is_dataclass(value := getattr(options, field.name)):
            yield from explained_keys(value, f"{prefix}{field.name}.")
        else:
            line = re.search(rf"^((?:    # .*\n)*)    {field.name}: .*?(?:  # (.*))?$", source, re.MULTILINE)
            meaning = " ".join([*line[1].replace("#", "").split(), line[2] or ""]) if line else field.metadata["help"]
            typed = json.dumps(value, separators=(",", ":")).replace('"', "")  # null, true and [a,b]
            yield prefix + field.name, typed, re.sub(r"\bNone\b", "null", meaning.strip())


def _with_text_quoted(schema: Any, argument: str, sweeps: bool) -> str:
    """Hydra would read 007 as 7, and refuse most punctuation. So text is quoted, unless it is in Hydra's own syntax."""

    def quoted(*texts: str) -> str:
        return ",".join(text if text == "null" else QuotedString(text, Quote.single).with_quotes() for text in texts)

    key, _, value = argument.partition("=")
    is_text, listed = _takes(schema, key, str), re.fullmatch(r"\[([^\[\]]+)\]", value)
    if not value or "${" in value:
        return argument
    if is_text and os.path.exists(os.path.expanduser(value)):
        return f"{key}={quoted(value)}"
    if re.search(r"""(^|[\[,] *)['"]""", value):  # The user has quoted it.
        return argument
    if listed and _takes(schema, key, tuple):
        return f"{key}=[{quoted(*map(str.strip, listed[1].split(',')))}]"
    if not is_text or value == "[]" or (sweeps and re.search(r"[(\[]", value)):
        return argument
    return f"{key}={quoted(*value.split(',')) if sweeps else quoted(value)}"


def _check_arguments(schema: Any, arguments: list[str], sweeps: bool, example: str) -> None:
    """Refuse, in a few words, what Hydra would misread or answer with a page."""
    parser = OverridesParser.create()
    has_own_configs = bool(_CONFIG_FLAGS & {argument.partition("=")[0] for argument in arguments})
    for before, argument in itertools.pairwise(["", *arguments]):
        key, equals, value = argument.partition("=")
        is_hydras = argument.startswith(("-", "~")) or (before.startswith("-") and not equals)  # a flag, or its value
        if key in {f"--{name}" for name in _annotations(schema)} or not (equals or is_hydras):
            raise InputError(f"{argument}: each argument is key=value, as in\n  {example}")
        if is_hydras:
            continue
        if not (has_own_configs or value.startswith("{")):  # a whole section may be given at once
            _check_key(schema, key, example)
        try:
            override = parser.parse_overrides([argument])[0]
        except HydraException:
            raise InputError(f"{argument}: Hydra cannot read this. Check its quotes and brackets") from None
        if override.is_sweep_override() and not sweeps:
            remedy = f', and a list needs brackets: "{key}=[{value}]"' * (key == "+adapt" or _takes(schema, key, tuple))
            raise InputError(f"{argument}: a sweep needs -m{remedy}")
        if key in _groups_of(schema) and not has_own_configs:
            _check_choices(override)


def _annotations(schema: Any) -> dict[str, Any]:
    """The type of each key, by its dotted name."""
    types = typing.get_type_hints(schema)
    sections = {name: _annotations(types.pop(name)) for name in list(types) if dataclasses.is_dataclass(types[name])}
    return types | {f"{name}.{key}": kind for name, section in sections.items() for key, kind in section.items()}


def _check_key(schema: Any, key: str, example: str) -> None:
    """Hydra's advice for an unknown key is to add it with a +, which the options would then refuse."""
    known = [*_groups_of(schema), *_annotations(schema)]
    is_plain = all(name.isidentifier() for name in key.split(".")) and not key.startswith("hydra.")
    if is_plain and key not in known:
        same_ending = [name for name in known if name.lstrip("+").rpartition(".")[2] == key.rpartition(".")[2]]
        close = same_ending or difflib.get_close_matches(key, known, 1, cutoff=0.8)
        hint = f"did you mean {' or '.join(close)}?" if close else f"--help lists them. An example:\n  {example}"
        raise InputError(f"{key}: there is no such key; {hint}")


def _takes(schema: Any, key: str, kind: type) -> bool:
    """Whether the key's value can be a `str`, say, or a `tuple`."""
    annotation = _annotations(schema).get(key.lstrip("+"))
    return any(kind in (choice, typing.get_origin(choice)) for choice in (annotation, *typing.get_args(annotation)))


def _groups_of(schema: Any) -> dict[str, str]:
    return _GROUPS if "system.kind" in _annotations(schema) else {}


def _check_choices(override: Override) -> None:
    """Hydra would merge any list of choices, and let a later one replace a part of an earlier one."""
    from ivector_torch.training.recipe import merged_choices

    for chosen in override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]:
        names = [getattr(name, "text", name) for name in (chosen if isinstance(chosen, list) else [chosen])]
        merged_choices(override.key_or_group, [str(name).removesuffix(".yaml") for name in names if name is not None])
