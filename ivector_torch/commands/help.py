"""`--help`: each key with its default, explained by the comment on its field in the option set."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from ivector_torch.core.options import CONF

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
