"""The training job: check everything that is quick to check, then train, adapt, score and store."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from ivector_torch import synthetic
from ivector_torch.backend.speakers import number_speakers, require_trainable
from ivector_torch.errors import InputError
from ivector_torch.frontend import BaseFrontend, Frontend
from ivector_torch.io.atomic import appearing
from ivector_torch.io.corpus import Corpus, read_corpus
from ivector_torch.pipeline.build import build_systems
from ivector_torch.pipeline.cache import digest
from ivector_torch.pipeline.claim import Claim
from ivector_torch.pipeline.config import Recipe, TrainConfig, TrainData
from ivector_torch.pipeline.dataset import Dataset
from ivector_torch.pipeline.evaluation_set import EvaluationSet
from ivector_torch.pipeline.outputs import RESULT_FILES, SKIPPED, publish
from ivector_torch.pipeline.provenance import require_one_extractor
from ivector_torch.pipeline.recipe import (
    check_adaptable,
    check_feasible,
    check_keys,
    inherited_recipe,
    own_recipe,
    with_sizes,
)
from ivector_torch.pipeline.run import Run, open_run
from ivector_torch.pipeline.survey import Survey, require_mostly_usable
from ivector_torch.system import IVectorSystem

SYNTHETIC = "Trained on the embedded synthetic corpus: its figures say nothing about real speech."


def train(config: TrainConfig, chosen: Collection[str] = ()) -> None:
    """`chosen` names the keys and groups that the user set. With `model`, the others come from the stored model."""
    check_keys(config)
    with open_run(config, needs_cache=True) as run:
        stored = IVectorSystem.load(Path(config.model).expanduser(), run.device) if config.model else None
        recipe = own_recipe(config) if stored is None else inherited_recipe(config, stored, chosen)
        data = config.data if config.data.train or stored else _synthetic_data(run, recipe)
        evaluation = EvaluationSet.read(data, recipe.gender_dependent) if data.eval else None
        source, new = _survey(data, recipe, run)
        surveys = [survey for survey in (source, new) if survey]
        tests = Survey.of("data.eval", evaluation.corpus, run.world) if evaluation else None
        _check_kinds([*surveys, *filter(None, [tests])], stored)
        extractor = require_one_extractor(stored, (u for s in (*surveys, tests) if s for u, _ in s.readable))
        if new:
            check_adaptable(recipe, source, new, stored)
        frontends = [] if stored is None or stored.reads_embeddings else stored.frontends
        if source and stored is None:
            recipe, frontends = with_sizes(recipe, source, surveys[1:])
            frontends = [frontend.to(run.device) for frontend in frontends]
        if frontends:
            _check_sizes(recipe, frontends, stored, len(surveys[0].readable), run)

        notes = [SYNTHETIC] * (data is not config.data or bool(stored and SYNTHETIC in stored.info.get("notes", ())))
        for note in notes:
            run.console.say(note)
        if tests:  # now, so that a bad recording stops the run before the training
            dataset = Dataset(tests, frontends, run)
            dataset.check_audio()
            dataset.require_all_usable()
        parent = stored.info if stored else {}
        fingerprint = digest(
            recipe,
            [survey.key for survey in surveys],
            parent.get("fingerprint"),
            stored and stored.subsystems[0].fingerprint(),
        )
        inputs = digest(fingerprint, evaluation.fingerprint(), config.metrics) if evaluation else fingerprint
        reads = data.train, data.adapt, data.eval, data.trials
        run.claim(Claim("train", inputs, (*RESULT_FILES, SKIPPED), reads, fingerprint, stores_model=True))
        systems = build_systems(run, recipe, frontends, source, new, stored, compare=evaluation is not None)
        final = list(systems.values())[-1]
        final.info |= {
            "fingerprint": fingerprint,
            "recipe": dataclasses.asdict(recipe),
            "data": parent.get("data", {}) | {survey.name: _summary(survey) for survey in surveys},
            "notes": notes + final.info["notes"],
        }
        if extractor and final.reads_embeddings:
            final.info["embeddings_extractor"] = extractor
        results = evaluation.score(systems, config.metrics, run) if evaluation else []
        if run.world.leads:
            trials = evaluation.trials if evaluation else None
            publish(run.out, run.console, trials, results, final.info["notes"], system=final)


def _summary(survey: Survey) -> dict[str, object]:
    speakers = {utterance.speaker for utterance, _ in survey.readable} - {None}
    return {
        "kind": survey.kind,
        "utterances": len(survey.readable),
        "speakers": len(speakers),
        "hours": survey.seconds / 3600,
    }


def _survey(data: TrainData, recipe: Recipe, run: Run) -> tuple[Survey | None, Survey | None]:
    """The source and the new domain."""
    corpora = {}
    if data.train:
        corpora["data.train"] = read_corpus(Path(data.train).expanduser(), data, genders=recipe.gender_dependent)
        _check_labels(corpora["data.train"], recipe)
    if data.adapt:
        corpora["data.adapt"] = read_corpus(Path(data.adapt).expanduser(), data, labels=False)
    with run.console.stage("reading headers"):
        surveys = {name: Survey.of(name, corpus, run.world) for name, corpus in corpora.items()}
    for name, survey in surveys.items():
        require_mostly_usable(name, len(survey.readable), survey.problems)
        amount = "embeddings" if survey.kind == "embeddings" else f"utterances, {survey.seconds / 3600:.2f} hours"
        run.console.say(f"{name}: {len(survey.readable):,} {amount}")
    return surveys.get("data.train"), surveys.get("data.adapt")


def _check_labels(corpus: Corpus, recipe: Recipe) -> None:
    if recipe.gender_dependent and not all(utterance.gender for utterance in corpus.utterances):
        raise InputError(
            f"gender_dependent=true needs a speaker for each utterance, and {corpus.folder / 'spk2gender'}"
        )
    if corpus.kind == "embeddings" and (recipe.system.kind != "ivector" or recipe.gender_dependent):
        raise InputError(f"{corpus.path}: embeddings cannot train system={recipe.system.kind}, or two genders' systems")
    if not corpus.labelled and recipe.system.kind in ("gsv_svm", "jfa"):
        raise InputError(f"{corpus.path}: has no speaker labels, which system={recipe.system.kind} needs")
    if corpus.labelled and recipe.system.kind != "gmm_ubm":
        try:
            require_trainable(number_speakers([u.speaker for u in corpus.utterances if u.speaker is not None]))
        except InputError as error:
            labels = corpus.folder / "utt2spk"
            where = (
                labels
                if labels.exists()
                else f"{corpus.path}{' (its first folder level is the speaker)' * corpus.path.is_dir()}"
            )
            raise InputError(f"{where}: {error}") from None


def _check_kinds(surveys: list[Survey], stored: IVectorSystem | None) -> None:
    kinds = {survey.kind for survey in surveys}
    if len(kinds) > 1 and (stored is None or "embeddings" in kinds):
        found = ", ".join(f"{survey.name} is {survey.kind}" for survey in surveys)
        raise InputError(f"the data must all be of one kind, but {found}")
    if stored and stored.reads_embeddings and kinds != {"embeddings"}:
        raise InputError("this model was trained on embeddings, so it reads embeddings and not audio or features")


def _check_sizes(
    recipe: Recipe, frontends: list[BaseFrontend], stored: IVectorSystem | None, utterances: int, run: Run
) -> None:
    """Print the sizes, and refuse those that cannot work."""
    if stored:
        ubm = dataclasses.replace(recipe.ubm, components=len(stored.ubm.means))
        recipe = dataclasses.replace(
            recipe, ubm=ubm, tv=dataclasses.replace(recipe.tv, rank=stored.subspace.rank if stored.subspace else None)
        )
    dimensions = [frontend.options.dimension for frontend in frontends[: None if recipe.fusion else 1]]
    check_feasible(recipe, utterances, max(dimensions), run.device)
    rate = f"{frontends[0].sample_rate} Hz, " if isinstance(frontends[0], Frontend) else ""
    views = f"{len(dimensions)} fused views of " * (len(dimensions) > 1)
    rank = f", rank {recipe.tv.rank}" * (recipe.system.kind == "ivector")
    sizes = f"{rate}{views}{', '.join(map(str, dimensions))} features, {recipe.ubm.components} Gaussians{rank}"
    processes = f", {run.world.size} processes" * (run.world.size > 1)
    run.console.say(f"{recipe.system.kind}: {sizes}; on {run.device}{processes}")


def _synthetic_data(run: Run, recipe: Recipe) -> TrainData:
    assert run.cache.folder
    if recipe.gender_dependent:
        raise InputError("gender_dependent=true needs data.train with spk2gender: the synthetic corpus has no genders")
    folder = run.cache.folder / f"synthetic-{digest(recipe.seed)[:8]}"
    if run.world.leads and not folder.exists():
        try:
            with run.console.stage("making the synthetic corpus"), appearing(folder) as partial:
                synthetic.write_corpus(partial, recipe.seed)
        except OSError:
            if not folder.exists():  # otherwise a run that shares the cache was quicker
                raise
    run.world.gather(None)  # the others wait for it
    adapt = str(folder / "adapt") if recipe.adapt.stages else None
    return TrainData(train=str(folder / "source"), adapt=adapt, eval=str(folder / "eval"))
