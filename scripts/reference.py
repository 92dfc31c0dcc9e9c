"""Write docs/reference/ from the package's docstrings, option classes and names of files.

    python scripts/reference.py

The Python page has each name in the `__all__` of the package and of its stages. The page of commands has what `--help`
prints. What an output means is written here, beside the name or the keys that the package gives it.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ivector_torch
from ivector_torch.commands import COMMANDS, cli, cluster, extract, identify, outputs, sweep
from ivector_torch.core.model import Model
from ivector_torch.core.trials import Turn
from ivector_torch.evaluation.metrics import PRESETS
from ivector_torch.io.lists import conversations, vectors
from ivector_torch.io.lists.rttm import EXPORT_SUFFIXES
from ivector_torch.model.speakers import Candidate, Identification
from ivector_torch.model.stream import Stream
from ivector_torch.training.recipe import Recipe

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by `make reference`. Change the docstrings, or scripts/reference.py. -->"
STAGES = "frontend", "gmm", "tv", "adaptation", "backend", "evaluation"
RESULTS = Stream, Identification, Candidate, Turn  # which calls return, and nobody imports
MAIN_CLASSES = "IVectorSystem", "Speakers", "Stream", "Identification", "DetectionCurve"  # shown with all their members
INHERITED = "identity", "requires_grad", "replace", "forget_derived"  # by `IVectorSystem`, from `Model`
SYSTEM_FIELDS = {
    "info": "How it was made: its `recipe`, its `data`, and the `notes` of adapting.",
    "calibrated_for": "The `fingerprint` that it had when it was calibrated.",
}
USUAL_MEMBERS = "forward", "pack", "pool", "posterior"  # of the other classes; the rest serve the package itself

SCORES, UNADAPTED_SCORES = outputs.SCORE_FILES
METRICS, REPORT = outputs.METRIC_FILES
FILES = {
    f"{outputs.MODEL}/": (
        "train calibrate import_kaldi import_onnx",
        "the whole system. It can be moved, and needs nothing else",
    ),
    SCORES: ("train score fuse", "a line `enroll test score` for each trial"),
    UNADAPTED_SCORES: ("train", "the same before adapting"),
    METRICS: ("train score evaluate fuse diarize", "[the errors](#metricsjson), if there is a key or a reference"),
    REPORT: (
        "train score evaluate fuse diarize",
        "one offline page: DET curves, the calibration, score distributions, EM objectives and the time per stage. "
        "For `diarize`, a timeline of each recording",
    ),
    outputs.OBJECTIVES: ("train", "the EM objective before each update: `stage`, `iteration`, `objective`"),
    "cache/": ("train", "statistics and checkpoints, for resuming. Delete it when you are done"),
    outputs.SKIPPED: ("train score extract cluster diarize", "each recording that was left out, with the cause"),
    identify.IDENTIFIED: ("identify", "[a row for each recording](#identifiedcsv), in the data's order"),
    cluster.UTT2SPK: ("cluster", "a speaker such as `speaker07` for each usable recording"),
    cluster.UNSURE: ("cluster", "recordings with under a second of speech, which are often placed wrongly"),
    conversations.RESULT: ("diarize", "a line for each turn, in seconds from the start of the file"),
    "turns/": ("diarize", "[a file for each recording and format](#exported-turns)"),
    f"{vectors.ARK} {vectors.SCP}": (
        "extract",
        "the vectors for Kaldi. If the folder is moved, the commands here still read its own ark, "
        "but Kaldi follows the full paths in the scp",
    ),
    vectors.NPZ: ("extract", "the arrays `ids` and `vectors`. It notes the extractor, so another model refuses it"),
    " ".join((*vectors.ONLINE_FILES, extract.EXTRACTOR_ID)): (
        "extract",
        "with `online=true`: an `--online-ivector-dir` for Kaldi's nnet3 scripts",
    ),
    sweep.SUMMARY: (
        "-m",
        "a row for each job of a sweep: `job`, the keys in which the jobs differ, the metrics, `seconds` and `error`. "
        "`eer_low` and `eer_high` are the 95% interval",
    ),
    outputs.RECORD: ("", "which run wrote each file, so that [no other replaces it](../training.md#the-output-folder)"),
}
TRIAL_METRICS = {
    "eer": "the equal error rate, where the straight lines between operating points cross",
    "min_dcf actual_dcf": "the normalised cost for each preset, at the best threshold and at the Bayes threshold",
    "min_dcf_unnormalized actual_dcf_unnormalized": "the same, not divided by the cost of always giving one answer",
    "cllr min_cllr": "the cost of the ratios in bits, and what a perfect calibration would leave",
    "at_even_odds": "the shares of `misses` and `false_accepts` at a threshold of 0, which is a prior of 0.5",
    "thresholds": "under `0.01` and `0.001`: the lowest `threshold` with at most that share of false accepts, and the "
    "`misses` there. Null with too few non-targets",
    "targets nontargets": "the numbers of trials",
    "confidence": "95% intervals of `eer` and `min_dcf`, from `metrics.resamples` draws of the speakers. Without "
    "speaker labels, ids that target trials join count as one speaker. Null with under three speakers",
    "conditions": "the metrics for each condition of the trial list",
    "spoofs": "if the key has any: their number as `trials`, the `eer` of the targets against them, and both for each "
    "attack under `conditions`. No other figure counts spoofs",
    outputs.COSINE: "all of the above for the plain cosine, if the model reads a network's vectors",
    "unadapted": "all of the above before adapting, in a run that adapts",
}
DIARIZATION_METRICS = {
    "der": "the diarization error rate, as a fraction of `scored_seconds`",
    "missed false_alarm confusion": "its three parts",
    "scored_seconds": "of speech in the reference",
    "collar_seconds": "forgiven on each side of a reference boundary",
    "recordings": "the rates for each recording",
}
EXPORTS = {
    "srt": "a subtitle for each turn that shows the speaker. SubRip has no escapes, so an invisible U+2060 follows "
    "`<`, `{`, `\\`, `&` and `--`",
    "vtt": "the same as WebVTT, with its escapes",
    "textgrid": "for Praat: an interval tier for each speaker",
    "audacity": "a label track, for File > Import > Labels",
    "csv": "`start`, `end` and `speaker`",
}
VERIFY_ANSWER = {
    "score": "the log-likelihood ratio",
    "same_speaker probability prior": "the decision, and the probability of the same speaker at that prior",
    "enrolled_speech_seconds": "of all the enrolment recordings",
}
IDENTIFY_ANSWER = {
    "speaker probability": "as in the CSV file. A stranger is null",
    "unknown_probability": "that the speaker is none of the enrolled",
    "ranking": "the `top` speakers, each with `name`, `score` and `probability`",
}
ANY_ANSWER = {
    "speech_seconds": "of the test recording",
    "several_speakers": "whether a recording seems to hold more than one voice",
    "cautions": "a list of sentences, which is empty if there is nothing to beware of",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split())


def key_table(meanings: Mapping[str, str]) -> str:
    return table(["key", "meaning"], [(code(keys), meaning) for keys, meaning in meanings.items()])


def commented_fields(cls: type) -> list[tuple[str, str, str]]:
    """A class's own fields: the name, the type or a tensor's declared shape, and the comment after it."""
    rows = []
    for name, declaration, comment in re.findall(r"^    ([a-z]\w*): (.*?)(?:  # (.*))?$", inspect.getsource(cls), re.M):
        kind, shape = declaration.partition(" = ")[0], re.search(r'= \w+\("([^"]*)"', declaration)
        is_shaped = shape and kind.startswith("Tensor")
        rows.append((name, f"[{', '.join(shape[1].split())}]" if is_shaped else kind.replace(" | ", " or "), comment))
    return rows


def signature(function: ast.FunctionDef, name: str) -> str:
    """As it is called: without `self`, and without the annotations of the arguments, which are mostly aliases."""
    function.args.args = [argument for argument in function.args.args if argument.arg not in ("self", "cls")]
    for argument in (*function.args.args, *function.args.kwonlyargs, *filter(None, [function.args.vararg])):
        argument.annotation = None
    result = "" if function.returns is None else ast.unparse(function.returns).strip("'")
    text = f"{name}({ast.unparse(function.args)})" + f" ->_{result}" * (result not in ("", "None"))
    return "```py\n" + textwrap.fill(text, 80, subsequent_indent="    ").replace("->_", "-> ") + "\n```"


def documented(value: Any) -> Iterator[str]:
    """The paragraphs about a function or a class."""
    name = value.__name__
    (node,) = ast.parse(inspect.getsource(inspect.unwrap(value))).body
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    yield f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield signature(node, name)
    if about := ast.get_docstring(node):
        yield about
    if isinstance(node, ast.FunctionDef):
        return
    if sections := [field.name for field in dataclasses.fields(Recipe) if field.type is value]:
        yield f"Its arguments are the [`{sections[0]}.*` keys](commands.md#{sections[0]}-keys)."
        return
    if name != "IVectorSystem" and (fields := commented_fields(value)):  # whose parts nobody passes in
        yield table(
            ["field", "type or shape", "meaning"], [(code(key), f"`{kind}`", text) for key, kind, text in fields]
        )
    members = [member for member in node.body if isinstance(member, ast.FunctionDef)]
    properties, methods = [], []
    if name == "IVectorSystem":
        properties = [(code(key), meaning) for key, meaning in SYSTEM_FIELDS.items()]
        inherited = ast.walk(ast.parse(inspect.getsource(Model)))
        members += [member for member in inherited if isinstance(member, ast.FunctionDef) and member.name in INHERITED]
    for member in members:
        about = ast.get_docstring(member) or ""
        if member.name == "__init__" and value is not Stream:
            yield signature(member, name)
        elif member.name in USUAL_MEMBERS or (name in MAIN_CLASSES and not member.name.startswith("_")):
            if "property" in map(ast.unparse, member.decorator_list):
                properties.append((code(member.name), " ".join(about.split())))
            else:
                methods += [f"#### `{name}.{member.name}`", signature(member, member.name), about]
    if properties:
        yield table(["property", "meaning"], properties)
    yield from filter(None, methods)


def python_page() -> Iterator[str]:
    yield "# Python API"
    yield "[Python](../python.md) has examples. Shapes are in brackets, in the symbols of [the method](../method.md)."
    yield "## `ivector_torch`"
    for name in sorted(ivector_torch.__all__, key=lambda name: name not in MAIN_CLASSES):
        yield from documented(getattr(ivector_torch, name))
    yield "## What the calls return"
    for value in RESULTS:
        yield from documented(value)
    for stage in STAGES:
        module = importlib.import_module(f"ivector_torch.{stage}")
        yield from (f"## `{module.__name__}`", str(module.__doc__))
        for name in module.__all__:
            yield from documented(getattr(module, name))


def commands_page() -> Iterator[str]:
    def keys(rows: Iterable[tuple[str, str, str]]) -> str:
        cells = [(f"`{key}`", "" if default == "NAME" else f"`{default}`", meaning) for key, default, meaning in rows]
        return table(["key", "default", "meaning"], cells)

    yield "# Commands and keys"
    yield (
        "Each command runs as `ivector-torch NAME key=value …` or `python -m ivector_torch.NAME key=value …`, and "
        "prints its part of this page for `--help`. The keys that most people need come first. "
        "[Output files](outputs.md) has what the commands write."
    )
    recipe = {field.name for field in dataclasses.fields(Recipe) if dataclasses.is_dataclass(field.type)}
    for name in COMMANDS:
        module = importlib.import_module(f"ivector_torch.commands.{name}")
        purpose, examples, *remarks = str(module.__doc__).strip().split("\n\n")
        common, others = cli.keys_by_use(str(module.__doc__), module.Config).values()
        sections: dict[str, list[tuple[str, str, str]]] = {}
        for row in others:
            section = row[0].partition(".")[0] if "." in row[0] else ""
            sections.setdefault(section if section in recipe else "", []).append(row)
        yield from (f"## `{name}`", purpose, f"```bash\n{examples}\n```", *remarks)
        yield keys([*common, *sections.pop("", [])])
        for section, rows in sections.items():
            yield from (f"### `{section}` keys", keys(rows))


def outputs_page() -> Iterator[str]:
    yield "# Output files"
    yield "A command writes into the folder `out`, which is a new `runs/DATE_TIME` unless you name one."
    rows = [(code(files), code(writers) or "all", content) for files, (writers, content) in FILES.items()]
    yield table(["file", "written by", "content"], rows)
    yield (
        "All text is UTF-8. In lists, archives and RTTM, whitespace in an id or a name is percent-encoded: `a b.wav` "
        "is `a%20b.wav`. In a CSV file, text that a spreadsheet would run or change has an apostrophe before it, as in "
        "`'=1+1` or `'007`; remove one to get the original. A CSV file with non-ASCII text starts with a byte-order "
        'mark, which Excel needs, so open it in Python with `encoding="utf-8-sig"`.'
    )
    yield "## metrics.json"
    yield (
        "Rates are fractions. A trial is accepted if its score is at least the threshold, so equal scores fall on the "
        "same side. Actual costs and Cllr read the scores as natural log-likelihood ratios, so they mean little for "
        "scores that are not calibrated."
    )
    yield from (key_table(TRIAL_METRICS), "That of `diarize` has other keys:", key_table(DIARIZATION_METRICS))
    yield "### Cost presets"
    yield "C_fa is 1. With several priors, the cost is the mean of their costs."
    presets = []
    for name, preset in PRESETS.items():
        weights = "known and unknown impostors count half each, if the key has both" * preset.balances_impostors
        weights += "each partition of the key counts alike" * preset.equalizes_partitions
        presets.append((code(name), f"{preset.miss_cost:g}", ", ".join(map(str, preset.priors)), weights))
    yield table(["preset", "C_miss", "P_target", "weights"], presets)
    yield (
        "A partition is a combination of the key's condition columns, such as gender and language. As in NIST's "
        "scoring software, the partitions' miss rates and their false-alarm rates are averaged at one threshold for "
        "all, and a partition that lacks one kind of trial is left out of that mean. To compare with NIST's figures, "
        "keep just the columns that its plan partitions by."
    )
    yield "## identified.csv"
    yield table(["column", "content"], [(code(name), text) for name, _, text in commented_fields(identify.Row)])
    yield "## Exported turns"
    yield "Each file is named by the recording's id, with `/` and the characters that Windows forbids percent-encoded."
    exports = [(code(form), f"`ID{suffix}`", EXPORTS[form]) for form, suffix in EXPORT_SUFFIXES.items()]
    yield table(["`export=`", "file", "content"], exports)
    yield "## Answers as JSON"
    yield (
        "With `format=json`, standard output holds one object on one line. Notes go to standard error, as does an "
        "error, which sets the exit status 1. If the model is not calibrated, the decision and the probabilities are "
        "null."
    )
    yield from ("`verify` gives:", key_table(VERIFY_ANSWER), "`identify` gives:", key_table(IDENTIFY_ANSWER))
    yield from ("Both add:", key_table(ANY_ANSWER))


def pages() -> dict[str, str]:
    parts = {"commands.md": commands_page(), "outputs.md": outputs_page(), "python.md": python_page()}
    return {name: "\n\n".join([NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, page in pages().items():
        (FOLDER / file).write_text(page, "utf-8", newline="\n")
