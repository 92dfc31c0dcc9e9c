"""The jobs that use a stored model: score and extract."""

from ivector_torch.io.corpus import read_corpus
from ivector_torch.io.vectors import write_vectors
from ivector_torch.pipeline.config import ExtractConfig, ScoreConfig
from ivector_torch.pipeline.dataset import Dataset, Survey
from ivector_torch.pipeline.evaluation_set import EvaluationSet
from ivector_torch.pipeline.outputs import list_skipped, publish, required
from ivector_torch.pipeline.run import open_run
from ivector_torch.system import IVectorSystem


def score(config: ScoreConfig) -> None:
    model = required(config.model, "model", "a stored model, such as RUN/model")
    required(config.data.eval, "data.eval", "the audio to score")
    with open_run(config) as run:
        system = IVectorSystem.load(model, run.device)
        evaluation = EvaluationSet.read(config.data, system.gender_dependent)
        dataset = Dataset(Survey.of("data.eval", evaluation.corpus, run), system.frontends, run)
        notes = system.info.get("notes", [])
        for note in notes:
            run.console.say(note)
        results = evaluation.score(dataset, {"result": system}, config.metrics)
        if run.world.leads:
            publish(run.out, run.console, evaluation.trials, results, notes)


def extract(config: ExtractConfig) -> None:
    model = required(config.model, "model", "a stored model, such as RUN/model")
    folder = required(config.data.eval, "data.eval", "the audio to extract from")
    with open_run(config) as run:
        system = IVectorSystem.load(model, run.device)
        corpus = read_corpus(folder, labels=False, channel=config.data.channel)
        dataset = Dataset(Survey.of("data.eval", corpus, run), system.frontends, run)
        extractors = [part.extractor for part in system.subsystems]
        remedy = "\nskip_unusable=true extracts the others"
        if not config.skip_unusable:
            dataset.require_all_usable(remedy)  # what the headers show, before the long part
        with run.console.stage("extraction, data.eval", dataset.steps):
            (vectors,) = dataset.collect(lambda shard: [system.vectors(dataset.items(shard, extractors))])
        if not (config.skip_unusable and dataset.usable):
            dataset.require_all_usable(remedy if dataset.usable else "")
        if run.world.leads:
            write_vectors(run.out, [utterance.id for utterance in dataset.usable], vectors.float().cpu().numpy())
            list_skipped(run.out, run.console, list(dataset.problems.values()))
            run.console.say(f"Wrote {len(vectors):,} vectors of {vectors.shape[1]} dimensions to {run.out}/ivectors.*")
