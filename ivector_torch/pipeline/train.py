"""The training job: check everything that is quick to check, then train, adapt, store and score."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ivector_torch import store, synthetic
from ivector_torch.backend.speakers import number_speakers, require_trainable
from ivector_torch.errors import InputError, UnusableAudio, first_few
from ivector_torch.frontend import Frontend
from ivector_torch.io.atomic import replacing
from ivector_torch.io.corpus import Corpus, read_corpus
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.config import Recipe, TrainConfig, TrainData
from ivector_torch.pipeline.dataset import Dataset, Survey
from ivector_torch.pipeline.evaluation_set import EvaluationSet
from ivector_torch.pipeline.genders import GENDERS, by_guessed_gender, by_known_gender
from ivector_torch.pipeline.outputs import list_skipped, publish
from ivector_torch.pipeline.recipe import check_feasible, check_keys, inherited_recipe, own_recipe, with_sizes
from ivector_torch.pipeline.run import Run, open_run
from ivector_torch.pipeline.stages import adapt_extractor, train_extractor, train_scoring
from ivector_torch.system import IVectorSystem

SYNTHETIC = "Trained on the embedded synthetic corpus: its figures say nothing about real speech."
UNLABELLED = "data.train has no speaker labels: the scores are centred cosines, and are not calibrated."


def train(config: TrainConfig, chosen: Collection[str] = ()) -> None:
    """`chosen` names the keys and groups that the user set. With `model`, the others come from the stored model."""
    check_keys(config)
    with open_run(config, needs_cache=True) as run:
        stored = IVectorSystem.load(Path(config.model).expanduser(), run.device) if config.model else None
        recipe = own_recipe(config) if stored is None else inherited_recipe(config, stored, chosen)
        data = config.data if config.data.train else _synthetic_data(run, recipe)
        evaluation = EvaluationSet.read(data, recipe.gender_dependent) if data.eval else None
        source, new, labelled = _survey(data, recipe, run)
        recipe = with_sizes(recipe, source, [new] if new else [])
        check_feasible(recipe, source, run.device)
        notes = [SYNTHETIC] * (not config.data.train) + [UNLABELLED] * (
            not labelled and recipe.system.kind == "ivector"
        )
        run.console.say("\n".join([*notes, _sizes(recipe, run)]))
        info = {
            "fingerprint": digest(recipe, source.key, new and new.key, stored and stored.info.get("fingerprint")),
            "recipe": dataclasses.asdict(recipe),
            "data": {s.name: {"utterances": len(s.readable), "hours": s.seconds / 3600} for s in (source, new) if s},
            "notes": notes,
        }
        frontends = stored.frontends if stored else [Frontend(recipe.frontend).to(run.device)]
        tests = None
        if evaluation:
            tests = Dataset(Survey.of("data.eval", evaluation.corpus, run), frontends, run)
            tests.require_all_usable()
        with _claimed(run, info["fingerprint"], config.overwrite):
            if tests:  # first, so that a bad recording stops the run before the training
                tests.prepare().require_all_usable()
            systems = _build(run, recipe, frontends, source, new, stored, compare=tests is not None)
            final = list(systems.values())[-1]
            final.info = info
            results = evaluation.score(tests, systems, config.metrics) if evaluation and tests else []
            if run.world.leads:
                final.save(run.out / "model", overwrite=True)
                run.console.say(f"Stored the model in {run.out / 'model'}")
                publish(run.out, run.console, evaluation.trials if evaluation else None, results, notes)


def _build(
    run: Run,
    recipe: Recipe,
    frontends: list[Frontend],
    source: Survey,
    new: Survey | None,
    stored: IVectorSystem | None,
    compare: bool,
) -> dict[str, IVectorSystem]:
    """The systems by name: the unadapted one if it is the result or is to be compared, then the adapted one."""
    sources = [
        Dataset(s, frontends, run).prepare() for s in (by_known_gender(source) if recipe.gender_dependent else [source])
    ]
    target = Dataset(new, frontends, run).prepare() if new else None
    datasets = [*sources, *filter(None, [target])]
    for dataset in datasets:
        _require_mostly_usable(dataset.name, len(dataset.usable), dataset.problems)
    if run.world.leads:
        problems = [*source.problems.values(), *(p for dataset in datasets for p in dataset.problems.values())]
        list_skipped(run.out, run.console, list(dict.fromkeys(problems)))

    if stored:
        extractors = [part.extractor for part in stored.subsystems]
    else:
        extractors = [train_extractor(dataset, frontends[0], recipe) for dataset in sources]

    def with_scoring(label: str) -> IVectorSystem:
        parts = [train_scoring(dataset, e, recipe, label) for dataset, e in zip(sources, extractors, strict=True)]
        if recipe.gender_dependent:
            parts = [part.replace(gender=gender) for part, gender in zip(parts, GENDERS, strict=True)]
        return IVectorSystem(parts)

    if not (new and target):
        return {"result": with_scoring("")}
    systems = {"unadapted": with_scoring("")} if compare else {}
    targets = by_guessed_gender(new, target, extractors) if recipe.gender_dependent else [target]
    extractors = [adapt_extractor(e, dataset, recipe) for e, dataset in zip(extractors, targets, strict=True)]
    return systems | {recipe.adapt.method: with_scoring("adapted ")}


def _survey(data: TrainData, recipe: Recipe, run: Run) -> tuple[Survey, Survey | None, bool]:
    """The source, the new domain, and whether the source has labels."""
    assert data.train
    corpus = read_corpus(Path(data.train).expanduser(), genders=recipe.gender_dependent, channel=data.channel)
    _check_labels(corpus, recipe)
    corpora = {"data.train": corpus}
    if data.adapt:
        corpora["data.adapt"] = read_corpus(Path(data.adapt).expanduser(), labels=False, channel=data.channel)
    with run.console.stage("reading headers"):
        surveys = [Survey.of(name, found, run) for name, found in corpora.items()]
    for survey in surveys:
        _require_mostly_usable(survey.name, len(survey.readable), survey.problems)
        run.console.say(f"{survey.name}: {len(survey.readable):,} utterances, {survey.seconds / 3600:.2f} hours")
    return surveys[0], surveys[1] if data.adapt else None, corpus.labelled


def _check_labels(corpus: Corpus, recipe: Recipe) -> None:
    if recipe.gender_dependent and not all(utterance.gender for utterance in corpus.utterances):
        raise InputError(f"gender_dependent=true needs a speaker for each utterance, and {corpus.path / 'spk2gender'}")
    if not corpus.labelled and recipe.system.kind in ("gsv_svm", "jfa"):
        raise InputError(f"{corpus.path}: has no speaker labels, which system={recipe.system.kind} needs")
    if corpus.labelled and recipe.system.kind != "gmm_ubm":
        try:
            require_trainable(number_speakers([u.speaker for u in corpus.utterances if u.speaker is not None]))
        except InputError as error:
            labels = corpus.path / "utt2spk"
            where = labels if labels.exists() else f"{corpus.path} (its first folder level is the speaker)"
            raise InputError(f"{where}: {error}") from None


def _require_mostly_usable(name: str, usable: int, problems: dict[str, str]) -> None:
    if len(problems) > usable:
        causes = first_few(list(problems.values()), "\n")
        raise UnusableAudio(
            f"{name}: {len(problems):,} of {len(problems) + usable:,} recordings are unusable:\n{causes}"
        )


def _sizes(recipe: Recipe, run: Run) -> str:
    rank = f", rank {recipe.tv.rank}" if recipe.system.kind == "ivector" else ""
    processes = f", {run.world.size} processes" if run.world.size > 1 else ""
    return (
        f"{recipe.system.kind}: {recipe.frontend.sample_rate} Hz, {recipe.frontend.dimension} features, "
        f"{recipe.ubm.components} Gaussians{rank}; on {run.device}{processes}"
    )


def _synthetic_data(run: Run, recipe: Recipe) -> TrainData:
    assert run.cache.folder
    if recipe.gender_dependent:
        raise InputError("gender_dependent=true needs data.train with spk2gender: the synthetic corpus has no genders")
    folder = run.cache.folder / f"synthetic-{digest(recipe.seed)[:8]}"
    if run.world.leads and not folder.exists():
        with run.console.stage("making the synthetic corpus"), replacing(folder) as partial:
            synthetic.write_corpus(partial, recipe.seed)
    run.world.gather(None)  # the others wait for it
    adapt = None if recipe.adapt.method == "none" else str(folder / "adapt")
    return TrainData(train=str(folder / "source"), adapt=adapt, eval=str(folder / "eval"))


@contextmanager
def _claimed(run: Run, fingerprint: object, overwrite: bool) -> Iterator[None]:
    """Hold `out` against other runs, and make sure that no different model in it would be lost."""
    if not run.world.leads:
        yield
        return
    folder, lock = run.out / "model", filelock.FileLock(run.out / "cache" / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"out={run.out}: another run is training into this folder") from None
    try:
        store.require_replaceable(folder)
        if folder.exists() and any(folder.iterdir()) and not overwrite:
            same = store.read_description(folder)["info"].get("fingerprint") == fingerprint
            if not same:
                raise InputError(
                    f"{folder}: holds a model of other data or options. Choose another out=, or add overwrite=true"
                )
        yield
    finally:
        lock.release()
