"""An evaluation's protocol: its trials and enrolment lists, joined to the utterances of a corpus."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.trials import Label, Trials
from ivector_torch.io.audio.clips import Clip, header_if_usable
from ivector_torch.io.lists import columns
from ivector_torch.io.lists.columns import IdIndex, with_side
from ivector_torch.io.lists.corpus import Corpus, ReadingOptions, Utterance, read_corpus
from ivector_torch.io.lists.table import Form, Table, listed, read_table
from ivector_torch.io.lists.trials import all_pairs, read_trials

_MODEL = ("modelid", "model", "speakerid", "speaker", "spkid", "spk", "id")
_MEMBER = ("segmentid", "segment", "segments", "utteranceid", "utterance", "utterances", "uttid", "utt", "utts")
_MEMBER_FILE = ("path", "file", "filename", "filepath", "wav", "audio", "recording", "recordingid")
_FORM = Form(
    {*_MODEL, *_MEMBER, *_MEMBER_FILE, "side", "channel"},
    lambda row, below: len(row) > 1 and any(re.search(r"\d|\.\w", cell) for cell in row),
)


class Enrollment(NamedTuple):
    utterances: list[str]
    origin: str  # the file and line that first list the model


def read_enrollment(paths: Iterable[Path], ids: Collection[str] = ()) -> dict[str, Enrollment]:
    """From lines `model utt1 utt2 …` or `model utt1,utt2`, or NIST's `modelid segment side`. A model may have many.

    The corpus's `ids` tell an utterance from a side, and an id with a comma from two ids.
    """
    models: dict[str, Enrollment] = {}
    for path in paths:
        table = read_table(path, _FORM, fields=2)
        for row, (model, members) in enumerate(_named_rows(table, ids) if table.header else _plain_rows(table, ids)):
            if not (model and members):
                raise InputError(f"{table.place(row)}: expected a model and its utterances")
            models.setdefault(listed(model), Enrollment([], table.place(row))).utterances.extend(members)
    return {model: Enrollment(list(dict.fromkeys(names)), origin) for model, (names, origin) in models.items()}


def _plain_rows(table: Table, ids: Collection[str]) -> Iterable[tuple[str, list[str]]]:
    table.require_width(2, 2, "model utterance …")
    rows = [_members(cell, table.separator, ids) for cell in table.text(1)]
    if all(len(row) == 2 and row[1].lower() in columns.SIDE_LETTERS and row[1] not in ids for row in rows):
        rows = [[with_side(call, columns.SIDE_LETTERS[side.lower()])] for call, side in rows]
    return zip(table.text(0), rows, strict=True)


def _named_rows(table: Table, ids: Collection[str]) -> Iterable[tuple[str, list[str]]]:
    model, member = table.find(*_MODEL), table.find(*_MEMBER, *_MEMBER_FILE)
    if model is None or member is None:
        raise InputError(f"{table.path}: the header needs the columns modelid and segment")
    columns.refuse_times(table, "A model cannot name a part of a recording; cut it with a manifest or segments")
    # Columns such as `utt`, `utt2` and `utt3` each hold a member.
    stem = table.header[member]
    texts = [table.text(i) for i, name in enumerate(table.header) if name.rstrip("0123456789") == stem]
    rows = [
        [name for cell in cells for name in _members(cell, table.separator, ids)] for cells in zip(*texts, strict=True)
    ]
    if (column := columns.find_side_column(table, "")) is not None:
        sides = columns.read_sides(table, column).tolist()
        rows = [[with_side(call, side) for call in row] for row, side in zip(rows, sides, strict=True)]
    return zip(table.text(model), rows, strict=True)


def _members(cell: str, separator: str | None, ids: Collection[str]) -> list[str]:
    if listed(cell) in ids:
        return [listed(cell)]
    fields = [listed(field.strip(' "')) for field in cell.split(separator)]
    return [name for field in fields for name in ([field] if field in ids else field.split(",")) if name]


class Protocol(NamedTuple):
    corpus: Corpus  # only the utterances that the trials use
    trials: Trials
    models: list[list[int]]  # for each enrolment id, its utterances' positions in the corpus
    tests: list[int]

    def speaker_numbers(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Of each enrolment id and each test id, if the corpus's labels are speakers."""
        speakers = [utterance.speaker for utterance in self.corpus.utterances]
        if None in speakers or len(set(speakers)) in (1, len(speakers)):  # Kaldi's stand-ins for unknown speakers
            return None
        numbers = np.unique(np.array(speakers), return_inverse=True)[1]
        enroll, test = numbers[[model[0] for model in self.models]], numbers[self.tests]
        targets = self.trials.labels == Label.TARGET
        # Folders such as `enroll` and `test` are not speakers, and the key shows it.
        agrees = enroll[self.trials.enroll.codes[targets]] == test[self.trials.test.codes[targets]]
        return (enroll, test) if agrees.any() else None


class _Choice(NamedTuple):
    """What an id in a list stands for."""

    id: str  # of the corpus, as lists spell it
    side: int | None = None

    def of(self, call: Utterance) -> Utterance:
        return call if self.side is None else call._replace(id=with_side(call.id, self.side)).on_channel(self.side)


def read_protocol(
    path: Path, options: ReadingOptions, trials_path: Path | None, enrollment_paths: list[Path], genders: bool = False
) -> Protocol:
    """By default the lists are `trials` and `enroll` beside the corpus. With no trials, all pairs are tried."""
    # A side in a list comes before one channel of the options, which is therefore chosen last.
    channel = None if options.channel == "all" else options.channel
    corpus = read_corpus(path, options if channel is None else replace(options, channel=None), genders=genders)
    folder, utterances = corpus.folder, _by_listed_id(corpus)
    if trials_path or (folder / "trials").is_file():
        trials = read_trials(trials_path or folder / "trials")
        beside = [folder / "enroll"] if (folder / "enroll").is_file() else []
        enrolled = read_enrollment(enrollment_paths or beside, utterances)
    elif enrollment_paths:
        raise InputError(f"data.enroll lists models, but {folder} has no file 'trials' for them. Set data.trials")
    elif all(u.speaker is not None for u in corpus.utterances):
        trials = all_pairs([u.id for u in corpus.utterances], [u.speaker or "" for u in corpus.utterances], folder)
        enrolled = {}
    else:
        raise InputError(f"{folder}: has no file 'trials', and no speaker labels to make pairs from. Set data.trials")

    models, tests = _join(trials, enrolled, utterances, corpus.path)
    order = {name: position for position, name in enumerate(utterances)}
    used = {*tests, *(choice for model in models for choice in model)}
    _require_sides_exist(used, utterances, corpus.path)
    chosen = sorted(used, key=lambda choice: (order[choice.id], -1 if choice.side is None else choice.side))
    positions = {choice: position for position, choice in enumerate(chosen)}
    return Protocol(
        Corpus(corpus.path, [choice.of(utterances[choice.id]).on_channel(channel) for choice in chosen]),
        trials,
        [[positions[choice] for choice in model] for model in models],
        [positions[choice] for choice in tests],
    )


def _by_listed_id(corpus: Corpus) -> dict[str, Utterance]:
    known = {listed(utterance.id): utterance for utterance in corpus.utterances}
    if len(known) < len(corpus.utterances):
        twice = next(u.id for u in corpus.utterances if known[listed(u.id)] is not u)
        raise InputError(f"{corpus.folder}: {twice!r} and {known[listed(twice)].id!r} are the same id in a list")
    return known


def _join(
    trials: Trials, enrolled: dict[str, Enrollment], utterances: dict[str, Utterance], path: Path
) -> tuple[list[list[_Choice]], list[_Choice]]:
    """What each enrolment id and each test id of the trials stands for."""
    index = IdIndex(utterances)
    alone = {name: _choose(name, index, path) for name in trials.enroll.names if name not in enrolled}
    tests = {name: _choose(name, index, path, trials.only_side_a) for name in trials.test.names}
    _require_known(trials, [alone, tests], path, min(utterances))
    _require_one_suffix(alone | tests, trials)
    models = []
    for model in trials.enroll.names:
        members = {model: alone[model]} if model in alone else {}
        if model in enrolled:
            members = {name: _choose(name, index, path) for name in enrolled[model].utterances}
            if missing := [name for name, choice in members.items() if choice is None]:
                raise InputError(f"{enrolled[model].origin}: {path} has no utterance {first_few(missing)}")
        models.append(list(dict.fromkeys(filter(None, members.values()))))
    return models, list(filter(None, tests.values()))


def _choose(name: str, index: IdIndex, path: Path, on_side_a: bool = False) -> _Choice | None:
    """The utterance of that name, or else a side of the call that it names."""
    spellings = [_Choice(name, 0 if on_side_a else None)]
    if sided := (name, 0) if on_side_a else columns.split_side(name):
        call, side = sided
        # Kaldi's recipes list the sides of a call as utterances, such as `call_A` or `call-A`.
        spellings += [_Choice(f"{call}{mark}{letter}") for mark in "_-" for letter in ("ab"[side], "AB"[side])]
        spellings.append(_Choice(call, side))
    for spelling in spellings:
        if spelling.id in index.ids:
            return spelling
    for spelling in spellings:
        if len(matches := index.matches(spelling.id)) > 1:
            raise InputError(f"{path}: the id {name!r} may be any of {first_few(matches)}; give it in full in the list")
        if matches:
            return spelling._replace(id=matches[0])
    return None


def _require_known(trials: Trials, choices: list[dict[str, _Choice | None]], path: Path, example: str) -> None:
    """`choices` are those of the enrolment ids and of the test ids."""
    unknown = [{name for name, choice in side.items() if choice is None} for side in choices]
    if not any(unknown):
        return
    sides = trials.enroll, trials.test
    in_enroll, in_test = (
        np.array([name in names for name in side.names])[side.codes] for side, names in zip(sides, unknown, strict=True)
    )
    affected = in_enroll | in_test
    trial = int(affected.argmax())
    side = trials.enroll if in_enroll[trial] else trials.test
    remedy = ". If it is a model, name the list of its utterances with data.enroll=FILE" if in_enroll[trial] else ""
    raise InputError(
        f"{trials.place(trial)}: the id {side.names[side.codes[trial]]!r} is not in {path}, whose ids look like "
        f"{example!r}. Unknown ids: {len(unknown[0] | unknown[1]):,}, in {int(affected.sum()):,} "
        f"of {len(trials):,} trials{remedy}"
    )


def _require_one_suffix(choices: dict[str, _Choice | None], trials: Trials) -> None:
    """A list with both `a.wav` and `a.mp3` means two files, so one file cannot stand for both."""
    names: dict[tuple[_Choice | None, str], str] = {}
    for name, choice in choices.items():
        stem = columns.without_suffix(name)
        if choice and stem != name and (other := names.setdefault((choice, stem), name)) != name:
            raise InputError(f"{trials.path}: lists both {other} and {name}, but there is only {choice.id}")


def _require_sides_exist(used: set[_Choice], utterances: dict[str, Utterance], path: Path) -> None:
    """Features, embeddings, a mono file and a channel that the corpus chose are one side of a call, and not both."""
    for name in sorted(choice.id for choice in used if choice.side == 1):
        source, is_named_twice = utterances[name].source, _Choice(name, 0) in used or _Choice(name) in used
        if not isinstance(source, Clip):
            lacks_side = is_named_twice
        elif source.channel is None:
            lacks_side = is_named_twice and (header := header_if_usable(source)) is not None and header.channels == 1
        else:
            lacks_side = source.channel != 1 or _Choice(name, 0) in used
        if lacks_side:
            raise InputError(
                f"{utterances[name].origin or path}: {name!r} is one side of a call or has one channel, and the lists "
                f"ask for another. Give each its own recording, such as {columns.without_suffix(name)}_a and _b"
            )
