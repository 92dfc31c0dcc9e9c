"""Train a system on labelled speech, or adapt one to a new domain with unlabelled audio.

ivector-torch train data.train=source data.eval=eval out=run
ivector-torch train model=bundled +adapt=auto data.adapt=new out=adapted
ivector-torch train data.train=source +recipe=fast +adapt=combined data.adapt=eval data.eval=eval out=paper

Without any data or model, it runs on a small synthetic corpus.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from ivector_torch.commands.job import JobOptions, notes_on, open_job
from ivector_torch.commands.outputs import OBJECTIVES, RESULT_FILES, SKIPPED, Claim, Outcome
from ivector_torch.commands.score import EvalData, evaluate_systems, fingerprint_of
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import option_set
from ivector_torch.evaluation.metrics import MetricOptions
from ivector_torch.io.atomic import appearing
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.model.system import IVectorSystem
from ivector_torch.runs.dataset import Dataset, require_mostly_usable
from ivector_torch.runs.passes import check_audio, require_one_extractor
from ivector_torch.runs.run import Run, digest
from ivector_torch.simulation import synthetic
from ivector_torch.training.adapt import adapt, changes_scoring, check_adaptable
from ivector_torch.training.fit import fit, plan, refit
from ivector_torch.training.recipe import Recipe, inherited_recipe, keys_of, recipe_of, sample_rate_for
from ivector_torch.training.trials import TrialSet

SYNTHETIC = "Trained on the embedded synthetic corpus: its figures say nothing about real speech."


@option_set
class TrainData(EvalData):
    train: str | None = None  # the source: labelled speech. None, with no model: the embedded synthetic corpus
    adapt: str | None = None  # unlabelled audio from the new domain


@option_set
class Config(Recipe, JobOptions):
    model: str | None = None  # a stored model to adapt or refit, such as RUN/model, or `bundled`. None: train a new one
    data: TrainData = TrainData()
    metrics: MetricOptions = MetricOptions()


def run(config: Config, chosen: Collection[str] = ()) -> Outcome:
    """`chosen` names the keys and groups that the user set. With `model`, the others come from the stored model."""
    _check_keys(config)
    with open_job(config, needs_cache=True) as job:
        stored, keys = job.system if config.model else None, keys_of(config)
        # Choosing a group sets all the keys of its section, and choosing a recipe sets all.
        changes = {key: keys[key] for key in keys if {key, key.partition(".")[0], "recipe"} & {"adapt", *chosen}}
        recipe = inherited_recipe(stored.info, changes) if stored else recipe_of(keys)
        data = config.data if config.data.train or stored else _synthetic_data(job.run, recipe)
        tests = TrialSet.read(data.eval, data, job.run, recipe.gender_dependent) if data.eval else None
        source, new = _read(data, recipe, job.run)
        datasets = [dataset for dataset in (source, new) if dataset]
        recipe = _settle(recipe, stored, source, new, tests)
        fingerprint = digest(recipe, [dataset.key for dataset in datasets], stored and stored.fingerprint())
        inputs = digest(fingerprint, fingerprint_of(tests), config.metrics) if tests else fingerprint
        reads = data.train, data.adapt, data.eval, data.trials
        job.claim(Claim("train", inputs, (*RESULT_FILES, OBJECTIVES, SKIPPED), reads, fingerprint, stores_model=True))
        notes = [SYNTHETIC] * (data is not config.data or bool(stored and SYNTHETIC in stored.info.get("notes", ())))
        job.console.say(*notes)

        systems = _systems(recipe, stored, source, new)
        final = list(systems.values())[-1]
        job.console.say(*notes_on(final))
        final.info["notes"] = notes + final.info["notes"]
        results = evaluate_systems(tests, systems, config.metrics) if tests else []
        if not job.leads:
            return None
        read = [*datasets, tests.dataset] if tests else datasets
        causes = dict.fromkeys(str(cause) for dataset in read for cause in dataset.problems.values())
        job.out.list_skipped(causes)
        return job.out.publish(tests and tests.protocol.trials, results, notes_on(final), system=final)


def _systems(
    recipe: Recipe, stored: IVectorSystem | None, source: Dataset | None, new: Dataset | None
) -> dict[str, IVectorSystem]:
    """By the names that the results show: the unadapted system, and then the adapted one."""
    if stored is None:
        assert source
        system = fit(source, plan(source, recipe.without_adaptation()))
    elif source and (not new or changes_scoring(recipe, stored)):
        system = refit(stored, source, recipe.without_adaptation())
    else:
        system = stored
    if not new:
        return {"result": system}
    return {"unadapted": system, " + ".join(recipe.adapt.stages): adapt(system, new, source, recipe)}


def _check_keys(config: Config) -> None:
    """Refuse combinations that leave something out, or that would silently ignore a key."""
    data, stages = config.data, config.adapt.stages
    if not data.train and config.model and not stages:
        raise InputError("data.train is missing: it trains the back ends again. To adapt the model, add +adapt=auto")
    if not data.train and not config.model and (data.adapt or data.eval or data.trials):
        raise InputError("data.train is missing: it names labelled speech. To adapt a stored model, give model=bundled")
    if (data.train or config.model) and stages and not data.adapt:
        raise InputError(f"data.adapt is missing: +adapt={stages[0]} needs unlabelled data from the new domain")
    if data.adapt and not stages:
        raise InputError("data.adapt is set but no method is: add +adapt=auto, iterative, concat or combined")
    if data.trials and not data.eval:
        raise InputError("data.eval is missing: it names the audio of data.trials")


def _read(data: TrainData, recipe: Recipe, run: Run) -> tuple[Dataset | None, Dataset | None]:
    """The source and the new domain."""
    datasets = {}
    for name, path, is_source in (("data.train", data.train, True), ("data.adapt", data.adapt, False)):
        if path:
            with run.console.stage(f"reading {name}"):
                corpus = read_corpus(Path(path).expanduser(), data, is_source, is_source and recipe.gender_dependent)
                datasets[name] = dataset = Dataset.of(name, corpus, run)
            require_mostly_usable(name, len(dataset.entries), dataset.problems)
            amount = "embeddings" if dataset.kind == "embeddings" else f"utterances, {dataset.seconds / 3600:.2f} hours"
            run.console.say(f"{name}: {len(dataset.entries):,} {amount}")
    return datasets.get("data.train"), datasets.get("data.adapt")


def _settle(
    recipe: Recipe, stored: IVectorSystem | None, source: Dataset | None, new: Dataset | None, tests: TrialSet | None
) -> Recipe:
    """Fill in the sizes, and refuse now whatever would stop the run after its training."""
    datasets = [dataset for dataset in (source, new, tests.dataset if tests else None) if dataset]
    kinds = {dataset.kind for dataset in datasets}
    if len(kinds) > 1 and (stored is None or "embeddings" in kinds):
        listed = ", ".join(f"{dataset.name} is {dataset.kind}" for dataset in datasets)
        raise InputError(f"the data must all be of one kind, but {listed}")
    require_one_extractor(stored, (utterance for dataset in datasets for utterance in dataset.utterances))
    if new:
        check_adaptable(recipe, source, new, stored)
    if source and stored is None:
        if kinds == {"audio"} and not recipe.frontend.sample_rate:
            rate = sample_rate_for([source, new] if new else [source])
            recipe = dataclasses.replace(recipe, frontend=dataclasses.replace(recipe.frontend, sample_rate=rate))
        recipe = plan(source, recipe).recipe
    if tests:
        check_audio(tests.dataset)
        tests.dataset.require_all_usable()
    return recipe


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
