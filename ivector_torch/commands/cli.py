"""The command line: Hydra composes the keys, the options validate them, and mistakes end in a short message."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import itertools
import os
import re
import shlex
import sys
import textwrap
import typing
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ivector_torch.core.errors import InputError, printable
from ivector_torch.core.options import CONF, validate
from ivector_torch.io.atomic import new_run_folder, require_outside_models, require_writable

_KEY_WIDTH, _PAGE_WIDTH = 36, 120


def help_text(about: str, schema: Any) -> str:
    lines = [about.strip()]
    if any(field.name == "system" for field in dataclasses.fields(schema)):
        lines += ["", "Groups (group=choice; adapt and recipe take a leading +):"]
        for folder in sorted(path for path in CONF.iterdir() if path.is_dir()):
            lines.append(f"  {folder.name}: {', '.join(sorted(path.stem for path in folder.glob('*.yaml')))}")
    lines += ["", "Keys (key=value), with their defaults:"]
    for key, default, meaning in explained_keys(schema()):
        shown = f"  {key}={_as_typed(default)}  ".ljust(_KEY_WIDTH)
        lines.append(textwrap.fill(meaning, _PAGE_WIDTH, initial_indent=shown, subsequent_indent=" " * _KEY_WIDTH))
    return "\n".join([*lines, "", "--cfg job shows what a command line composes, and -m runs a sweep."])


def explained_keys(options: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Each key, its value, and the comment above its field or after it."""
    source = "".join(inspect.getsource(cls) for cls in type(options).__mro__ if dataclasses.is_dataclass(cls))
    for field in dataclasses.fields(options):
        if dataclasses.is_dataclass(value := getattr(options, field.name)):
            yield from explained_keys(value, f"{prefix}{field.name}.")
        elif found := re.search(rf"^((?:    # .*\n)*)    {field.name}: .*?(?:  # (.*))?$", source, re.MULTILINE):
            meaning = " ".join([*found[1].replace("#", "").split(), found[2] or ""]).strip()
            yield prefix + field.name, value, re.sub(r"\bNone\b", "null", meaning)


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


_COMBINABLE_GROUPS = ("adapt",)  # the others take one choice
_CONFIG_FLAGS = {"--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"}
_READ_AS_TYPED = re.compile(r"[A-Za-z./][\w./-]*", re.ASCII)
_SETTING_KEYS = ("out", "cache", "device", "memory", "overwrite")  # they do not decide a result


def run_command(name: str, command: Any) -> None:
    """Run a command's module on the keys of the command line."""
    schema = command.Config
    if {"--help", "-h"} & set(sys.argv[1:]):
        print(help_text(command.__doc__, schema))
        return
    register_defaults(name, schema)
    sys.argv[1:] = [_quoted_if_unambiguous(schema, argument) for argument in sys.argv[1:]]
    try:
        check_arguments(schema, sys.argv[1:])
    except InputError as error:
        _fail(str(error))
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    def main(keys: DictConfig) -> None:
        try:
            extras = [_chosen_keys()] if name == "train" else []
            command.run(validate(schema, _for_this_job(keys)), *extras)
        except (InputError, OSError, OmegaConfBaseException) as error:
            _fail(str(error))
        except KeyboardInterrupt:
            _fail("interrupted", 130)

    hydra.main(str(CONF), name, version_base="1.3")(main)()


def register_defaults(name: str, schema: Any) -> None:
    """The options hold the defaults, so the YAML files hold only differences."""
    sweep_folder = functools.cache(lambda out: str(Path(str(out)).expanduser() if out else new_run_folder()))
    OmegaConf.register_new_resolver("sweep_folder", lambda out: sweep_folder(out), replace=True)
    node = dataclasses.asdict(schema()) | {"hydra": {"job": {"name": name}}}
    ConfigStore.instance().store(f"{name}_defaults", node)


def _chosen_keys() -> set[str]:
    """The keys and groups named on the command line."""
    return {override.partition("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task}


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


def _quoted_if_unambiguous(schema: Any, argument: str) -> str:
    """Spare the user Hydra's inner quotes where a value has one meaning: an existing path, or words in any script."""
    key, _, value = argument.partition("=")
    if not _takes_text(schema, key) or "${" in value or _READ_AS_TYPED.fullmatch(value):
        return argument
    is_words = not value.isascii() and not re.search(r"""[,=#'"\\()\[\]{}]""", value)
    return f"{key}={_quoted(value)}" if is_words or os.path.exists(os.path.expanduser(value)) else argument


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def check_arguments(schema: Any, arguments: list[str]) -> None:
    """Refuse, in a few words, what Hydra would misread or answer with a page."""
    parser, overrides = OverridesParser.create(), []
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    has_own_configs = bool(_CONFIG_FLAGS & {argument.partition("=")[0] for argument in arguments})
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument.startswith("-") or not equals:
            continue
        if not has_own_configs:
            _check_key(schema, key)
        try:
            override = parser.parse_overrides([argument])[0]
        except HydraException:
            raise _unreadable(schema, key, value) from None
        if override.is_sweep_override() and not sweeping:
            raise _unreadable(schema, key, value)
        if not override.is_sweep_override() and _takes_text(schema, key) and _is_changed_text(override.value(), value):
            raise _unreadable(schema, key, value)
        if _is_group(key) and not has_own_configs:
            for chosen in override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]:
                _check_choices(key, chosen if isinstance(chosen, list) else [chosen])
        overrides.append(override)
    if sweeping:
        _check_sweep_folder(overrides)


def _annotations(schema: Any) -> dict[str, Any]:
    """The type of each key and section, by its dotted name."""
    found = typing.get_type_hints(schema)
    sections = {name: _annotations(kind) for name, kind in found.items() if hasattr(kind, "__dataclass_fields__")}
    return found | {f"{name}.{key}": kind for name, section in sections.items() for key, kind in section.items()}


def _annotation(schema: Any, key: str) -> Any:
    return _annotations(schema).get(key.lstrip("+"))


def _check_key(schema: Any, key: str) -> None:
    """Hydra's advice for an unknown key is to add it with a +, which the options would then refuse."""
    known = list(_annotations(schema))
    is_plain = all(name.isidentifier() for name in key.split(".")) and not key.startswith("hydra.")
    if is_plain and key not in known and not (_is_group(key) and any(map(_is_group, known))):
        same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        close = same_ending or difflib.get_close_matches(key, known, 1, cutoff=0.8)
        hint = f"did you mean {' or '.join(close)}?" if close else "--help lists them"
        raise InputError(f"{key}: there is no such key; {hint}")


def _takes_text(schema: Any, key: str) -> bool:
    return str in (annotation := _annotation(schema, key), *typing.get_args(annotation))


def _takes_list(schema: Any, key: str) -> bool:
    annotation = _annotation(schema, key)
    return any(typing.get_origin(kind) is tuple for kind in (annotation, *typing.get_args(annotation)))


def _is_group(key: str) -> bool:
    return key.lstrip("+").isidentifier() and (CONF / key.lstrip("+")).is_dir()


def _is_changed_text(value: Any, text: str) -> bool:
    """Whether Hydra took a name such as 007, 1e5 or true for another one."""
    if isinstance(value, list):
        return any(item is None or _is_changed_text(item, text) for item in value)
    words = [word.strip() for word in text.strip("[]").split(",")]
    return isinstance(value, bool) or (isinstance(value, int | float) and str(value) not in words)


def _unreadable(schema: Any, key: str, value: str) -> InputError:
    """With the argument as it must be typed in a shell."""
    items = [item.strip() for item in value.strip("[]").split(",")]
    if _is_group(key) and key.lstrip("+") not in _COMBINABLE_GROUPS:
        return InputError(f"{key}={value}: takes one choice. A sweep needs -m")
    if _is_group(key):
        remedy = f"{key}=[{','.join(items)}]"
    elif _takes_list(schema, key) and (value.startswith("[") or not _takes_text(schema, key)):
        remedy = f"{key}=[{','.join(map(_quoted, items))}]"
    elif _takes_text(schema, key):
        remedy = f"{key}={_quoted(value)}"
    else:
        return InputError(f"Hydra cannot read {f'{key}={value}'!r}. --help lists the keys, and a sweep needs -m")
    typed = shlex.quote(remedy) if set(remedy) & set('"$`\\!') else f'"{remedy}"'
    return InputError(
        f"Hydra cannot read {f'{key}={value}'!r} as it is. A list needs brackets, and a value that looks like a "
        f"number or holds punctuation needs inner quotes: {typed}. A sweep needs -m"
    )


def _check_choices(key: str, chosen: list[Any]) -> None:
    """Hydra would merge any list of choices, and let a later one replace a part of an earlier one."""
    group, chosen = key.lstrip("+"), list(dict.fromkeys(str(getattr(c, "text", c)) for c in chosen if c is not None))
    files = {path.stem: path for path in sorted((CONF / group).glob("*.yaml"))}
    shown = f"{key}={chosen[0]}" if len(chosen) == 1 else f"{key}=[{','.join(chosen)}]"
    if any(choice.removesuffix(".yaml") not in files for choice in chosen):
        raise InputError(f"{shown}: choose from {', '.join(files)}")
    if len(chosen) > 1 and group not in _COMBINABLE_GROUPS:
        raise InputError(f"{shown}: {group} takes one choice")
    settings: dict[str, Any] = {name: OmegaConf.load(files[name.removesuffix(".yaml")]) for name in chosen}
    for (first, one), (second, other) in itertools.combinations(settings.items(), 2):
        if clashes := [name for name in one if name in other and one[name] != other[name]]:
            raise InputError(f"{shown}: {first} and {second} both set {group}.{clashes[0]}, so choose one of them")


def _check_sweep_folder(overrides: list[Override]) -> None:
    """Hydra writes multirun.yaml, which says what each numbered folder holds, before any job can refuse the folder."""
    values = {override.key_or_group: override.value() for override in overrides}
    out = getattr(values.get("out"), "text", values.get("out"))
    if not isinstance(out, str | int):
        return
    record = Path(str(out), "multirun.yaml").expanduser()
    require_outside_models(record, f"out={out}")
    require_writable(record)
    if not record.exists() or values.get("overwrite") is True:
        return

    def deciding(lines: Iterable[str | None]) -> set[str | None]:
        return {line for line in lines if str(line).partition("=")[0] not in _SETTING_KEYS}

    with contextlib.suppress(Exception):  # whatever cannot be read as this sweep's is someone else's
        earlier = OmegaConf.to_container(OmegaConf.select(OmegaConf.load(record), "hydra.overrides.task"))
        asked = (override.input_line for override in overrides if not override.is_hydra_override())
        if deciding(typing.cast(list[str], earlier)) == deciding(asked):
            return
    raise InputError(f"out={out}: holds another sweep's multirun.yaml. Choose another out=, or add overwrite=true")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    raise SystemExit(status)
