"""Group recordings by speaker.

ivector-torch cluster data.eval=archive out=groups
ivector-torch cluster data.eval=archive num_speakers=12 model=run/model out=groups
"""

from itertools import compress

from ivector_torch.commands.job import AudioData, JobOptions, open_job
from ivector_torch.commands.outputs import SKIPPED, required
from ivector_torch.core.options import Count, option_set
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.table import listed
from ivector_torch.model.extraction import speech_check_of
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import embed_for
from ivector_torch.training.archives import SURE_SECONDS, cluster_archive, require_clusterable

UTT2SPK, UNSURE = "utt2spk", "unsure.txt"


@option_set
class Config(JobOptions):
    data: AudioData = AudioData()
    num_speakers: Count | None = None  # how many groups to make. None: as many as the scores show
    self_adapt: bool = True  # adapt the model to these recordings first, where enough people recur in them


def run(config: Config) -> None:
    data = required(config.data.eval, "data.eval", "the recordings to group")
    with open_job(config) as job:
        system, corpus = job.system, read_corpus(data, config.data, labels=False, must_exist=False)
        require_clusterable(len(corpus.utterances), config.num_speakers)
        dataset = Dataset.of("data.eval", corpus, job.run)
        inputs = dataset.key, config.num_speakers, config.self_adapt
        job.claim_results("cluster", (UTT2SPK, UNSURE, SKIPPED), *inputs, reads=[data])
        (embedded,) = embed_for([system], dataset, speech_check_of(system))
        if not embedded.utterances:
            dataset.require_all_usable()
        if not job.leads:
            return
        with job.console.stage("clustering"):
            speakers, notes = cluster_archive(system, embedded.embeddings, config.num_speakers, config.self_adapt)
        job.console.say(*notes)
        count = int(speakers.max()) + 1
        ids = [listed(utterance.id) for utterance in embedded.utterances]
        pairs = zip(ids, speakers.tolist(), strict=True)
        lines = [f"{name} speaker{number + 1:0{len(str(count))}}\n" for name, number in pairs]
        job.out.stage(UTT2SPK).write_text("".join(lines), "utf-8")
        if short := list(compress(ids, (embedded.embeddings.speech_seconds < SURE_SECONDS).tolist())):
            job.out.stage(UNSURE).write_text("".join(f"{name}\n" for name in short), "utf-8")
            cause = f"{len(short):,} recordings hold less than {SURE_SECONDS:g} s of speech"
            job.console.say(f"{cause}, so their groups are unsure. {job.out.path / UNSURE} lists them.")
        job.finish(dataset, f"{len(lines):,} recordings in {count:,} groups to {job.out.path / UTT2SPK}")
