"""Outputs are never lost, mixed with another run's or left stale, and they keep their links and modes.

The commands run from their real entry points and command lines, but in this process.
"""

import contextlib
import dataclasses
import re
import runpy
import shlex
import shutil
import stat
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, close, metrics_of, scores_of

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch import commands as process
from ivector_torch.commands import cli
from ivector_torch.commands.outputs import Claim, OutputFolder
from ivector_torch.io.lists.corpus import read_corpus

QUICK = "ubm.components=4", "tv.rank=5", "tv.iterations=1", "calibration_folds=0", "metrics.resamples=0"


@pytest.fixture
def shell(trained, recordings, tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with `run` (a finished run), `eval` and `other` (audio), and `key`."""
    shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    for name, paths in (("eval", recordings[:12]), ("other", recordings[12:24])):
        for path in paths:
            (tmp_path / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / name / path.parent.name)
    pairs = [pair for pair in scores_of(trained) if all((tmp_path / "eval" / name).exists() for name in pair)]
    (tmp_path / "key").write_text("".join(f"{int(a[:7] == b[:7])} {a} {b}\n" for a, b in pairs))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "starting", contextlib.nullcontext)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # so that it is put back

    def run(line, refused=None):
        name, *arguments = shlex.split(line)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        before, status = refused and contents(tmp_path), 0
        try:
            runpy.run_module(f"ivector_torch.{name}", run_name="__main__")
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert bool(status) == bool(refused), printed.err
        if refused:
            assert re.search(refused, printed.err), printed.err
            assert contents(tmp_path) == before
        return printed.err if refused else printed.out

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != ".lock"}


def visible(folder):
    return {path.name for path in Path(folder).iterdir() if path.name[0] != "."}


def other_model(folder):
    """Of the same rank as the one in `run`."""
    system = IVectorSystem.load("run/model")
    system.subspace.matrix.mul_(2)
    system.save(folder)


@pytest.mark.parametrize(
    ("line", "change", "name"),
    [
        ("score model=run/model data.eval=eval metrics.resamples=0", "data.eval=other", "metrics.json"),
        ("extract model=run/model data.eval=eval", "data.eval=other", "ivectors.scp"),
        ("evaluate scores=run/scores.txt data.trials=key", "metrics.resamples=0", "report.html"),
        ("fuse scores=run/scores.txt data.trials=key metrics.resamples=0", "prior=0.3", "scores.txt"),
        (f"train data.train=other data.eval=eval {' '.join(QUICK)}", "data.eval=other", "metrics.json"),
    ],
    ids=lambda value: value.split()[0],
)
def test_only_the_same_command_replaces_results_unasked(line, change, name, shell):
    Path("out").mkdir()
    (path := Path("out", name)).write_text("the user's")
    Path("out/notes.txt").write_text("never touched")
    shell(f"{line} out=out", refused=f"{name}.*add overwrite=true")
    shell(f"{line} out=out overwrite=true")
    shell(f"{line} out=out")
    shell(f"{line} {change} out=out", refused="add overwrite=true")
    path.write_text(path.read_text() + " ")
    shell(f"{line} out=out", refused=f"remove {name}, which")
    shell(f"{line} {change} out=out overwrite=true")
    assert Path("out/notes.txt").read_text() == "never touched"


def test_changed_data_or_another_model_is_another_run(shell):
    shell(line := "score model=run/model data.eval=eval data.trials=key metrics.resamples=0 out=out")
    other_model("second")
    shell(f"{line} model=second", refused="add overwrite=true")
    Path("key").write_text("".join(Path("key").read_text().splitlines(True)[1:]))
    shell(line, refused="add overwrite=true")


def test_training_may_add_an_evaluation_but_not_replace_a_model_that_was_changed(shell):
    shell(line := f"train data.train=other {' '.join(QUICK)} out=out")
    shell(line := f"{line} data.eval=eval")
    system = IVectorSystem.load("out/model")
    system.subspace.matrix.mul_(2)
    system.save("out/model", overwrite=True)
    shell(line, refused="holds a model of other data")


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("norm: {cohort: 30}", "--config-dir=mine +experiment=it", ("cosine", "zt", 30)),
        ("norm: {method: none}", "--config-dir=mine +experiment=it norm.cohort=9", ("cosine", "none", 9)),
        ("defaults: [override /backend: plda]", "--config-dir=mine +experiment=it", ("plda", "zt", 20)),
        ("defaults: [/train, _self_]\nnorm: {method: s}", "-cd mine -cn experiment/it", ("cosine", "s", 20)),
    ],
)
def test_a_stored_model_takes_options_from_the_users_own_yaml(text, keys, expected, shell):
    """Also where they are the defaults, from which the stored recipe differs."""
    system = IVectorSystem.load("run/model")
    system.info["recipe"]["backend"]["kind"] = "cosine"
    system.info["recipe"]["norm"] |= {"method": "zt", "cohort": 20}
    system.save("stored")
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/it.yaml").write_text(f"# @package _global_\n{text}\nmodel: stored\n")
    shell(f"train {keys} data.train=other out=out")
    recipe = IVectorSystem.load("out/model").info["recipe"]
    assert (recipe["backend"]["kind"], recipe["norm"]["method"], recipe["norm"]["cohort"]) == expected


def test_results_in_a_folder_belong_together(shell):
    shell("extract model=run/model data.eval=eval out=run")
    shell("evaluate scores=run/scores.txt data.trials=key out=run overwrite=true")
    vectors = {"ivectors.ark", "ivectors.scp", "ivectors.npz"}
    assert visible("run") == {"model", "scores.txt", "metrics.json", "report.html", "objectives.csv", *vectors}
    shutil.copy("run/scores.txt", "elsewhere.txt")
    shell("evaluate scores=elsewhere.txt data.trials=key out=run", refused="add overwrite=true")
    shell("evaluate scores=elsewhere.txt data.trials=key out=run overwrite=true")
    assert (
        visible("run") == {"model", "metrics.json", "report.html", "objectives.csv", *vectors}
        and metrics_of("run")["targets"] == 18
    )
    shell("calibrate model=run/model data.eval=eval out=run", refused="add overwrite=true")
    shell("calibrate model=run/model data.eval=eval out=run overwrite=true")
    assert visible("run") == {"model", "objectives.csv", *vectors}  # a calibration leaves the vectors as they are
    other_model("second")
    shell("score model=second data.eval=eval out=run", refused="add overwrite=true")
    shell(f"train data.train=other {' '.join(QUICK)} out=run overwrite=true")
    assert visible("run") == {"model", "cache", "report.html", "objectives.csv"}


def test_files_in_a_subfolder_are_claimed_and_a_record_reaches_no_further(tmp_path):
    def write(*names, overwrite=False):
        with OutputFolder(str(tmp_path / "out"), overwrite) as out:
            out.claim(Claim("diarize", "same", ()))
            for name in names:
                out.stage(name).write_text("turns")
            out.commit()

    write("turns/a.srt", "turns/b.srt")
    write("turns/a.srt")
    assert visible(tmp_path / "out/turns") == {"a.srt"}
    (tmp_path / "out/turns/b.srt").write_text("the user's")
    with pytest.raises(InputError, match=r"turns/b.srt.*overwrite=true"):
        write("turns/b.srt")
    (tmp_path / "a.srt").write_text("turns")
    record = tmp_path / "out/.results.json"
    record.write_text(record.read_text().replace("turns/", "../"))
    write(overwrite=True)
    assert (tmp_path / "a.srt").exists() and (tmp_path / "out/turns/b.srt").read_text() == "the user's"


def test_an_input_is_never_replaced(shell):
    shutil.copy("run/scores.txt", "run/metrics.json")
    shell("evaluate scores=run/metrics.json data.trials=key out=run overwrite=true", refused="would overwrite")
    shell("fuse scores=run/scores.txt data.trials=key out=run overwrite=true", refused="would overwrite")


def test_runs_that_start_in_one_second_get_two_folders(shell, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "noon")
    with OutputFolder(None) as unfinished:
        assert unfinished.path == Path("runs/noon")
        for sweep in ("", "-m", "-m"):
            shell(f"evaluate {sweep} scores=run/scores.txt data.trials=key metrics.resamples=0")
    found = sorted(str(path.parent) for path in Path("runs").rglob("metrics.json"))
    assert found == ["runs/noon_1", "runs/noon_2/0", "runs/noon_3/0"] and not Path("runs/noon").exists()


def test_a_sweep_keeps_another_sweeps_record(shell):
    for _ in range(2):
        shell(line := "evaluate -m scores=run/scores.txt data.trials=key out=sweep metrics.resamples=0,2")
    shell(f"{line},3", refused="another sweep")
    shell(f"{line},3 overwrite=true")
    assert visible("sweep") == {"0", "1", "2", "multirun.yaml", "summary.csv", "report.html"}
    Path("sweep/summary.csv").write_text("edited")
    shell(f"{line},3", refused="summary.csv.*overwrite=true")


@pytest.mark.parametrize(
    "line",
    [
        "score model=run/model data.eval=eval out=run/model",
        "score model=run/model data.eval=eval out=link/deeper overwrite=true",
        "extract model=run/model data.eval=eval cache=run/model/cache",
        "evaluate -m scores=run/scores.txt data.trials=key out=run/model",
        "enroll model=run/model data.enroll=eval speakers=run/model/known",
        "train data.train=eval out=run/model",
    ],
)
def test_nothing_is_written_inside_a_model(line, shell):
    Path("link").symlink_to("run/model")
    shell(line, refused="inside the stored model")


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_enrolments_keep_their_link_and_mode(shell):
    Path("link").symlink_to("real")
    shell("enroll model=run/model data.enroll=eval speakers=link")
    Path("real").chmod(0o600)
    first, *rest = sorted(visible("eval"))
    shell(f"enroll model=run/model remove={first} speakers=link")
    assert Speakers.load("real", IVectorSystem.load("run/model")).names == rest
    assert Path("link").is_symlink() and mode("real") == 0o600
    Path("real").chmod(0o444)
    shell(f"enroll model=run/model remove={rest[0]} speakers=link", refused="read-only")


@pytest.mark.parametrize(("command", "name"), [("score", "scores.txt"), ("extract", "ivectors.npz")])
def test_results_keep_their_link_and_mode(command, name, shell):
    Path("out").mkdir(), Path("real").touch(0o640)
    Path("out", name).symlink_to("../real")
    shell(line := f"{command} model=run/model data.eval=eval out=out overwrite=true")
    assert Path("out", name).is_symlink() and mode("real") == 0o640 and Path("real").stat().st_size > 500
    Path("real").chmod(0o444)
    shell(line, refused=f"{name}: is read-only")


def test_vectors_are_scored_only_by_their_own_extractor(shell):
    other_model("second")
    shell("extract model=run/model data.eval=eval out=vectors")
    shell("extract model=second data.eval=other out=theirs")
    Path("subset.scp").write_text(Path("vectors/ivectors.scp").read_text())
    for data in ("vectors", "vectors/ivectors.npz", "vectors/ivectors.ark", "subset.scp"):
        shell(f"score model=second data.eval={data} data.trials=key", refused="another extractor")
    shell("enroll model=second data.enroll=vectors name=a speakers=known", refused="another extractor")
    shell("train model=second +adapt=center data.adapt=vectors", refused="another extractor")
    shell("train data.train=vectors +adapt=center data.adapt=theirs", refused="another extractor")
    shell("train data.train=theirs out=back-end")
    shell("score model=back-end/model data.eval=vectors data.trials=key", refused="another extractor")
    shell("score model=run/model data.eval=vectors data.trials=key metrics.resamples=0 out=vectors")
    found = scores_of("vectors")
    close(list(found.values()), [scores_of("run")[pair] for pair in found], 1e-3)


def test_a_moved_folder_reads_its_own_vectors(shell):
    shell("extract model=run/model data.eval=eval out=vectors")
    expected = np.load("vectors/ivectors.npz")["vectors"]
    Path("vectors").rename("moved")
    for _ in range(2):  # first nothing is at the old place, and then other vectors are
        for path in ("moved", "moved/ivectors.scp"):
            assert np.array_equal([u.source.values for u in read_corpus(Path(path)).utterances], expected)
        shell("extract model=run/model data.eval=other out=vectors")


def test_a_switch_is_set_as_the_messages_spell_it(shell, recordings):
    Path("data").mkdir()
    Path("data/wav.scp").write_text(f"a tail -c +1 {recordings[0]} |\n")
    printed = shell(line := "extract model=run/model data.eval=data out=out", refused="shell command")
    shell(f"{line} {re.search(r'data[.]allow_commands=[a-z]+', printed)[0]} data.use_features=false")
    close(np.load("out/ivectors.npz")["vectors"], IVectorSystem.load("run/model").embed(recordings[0]))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        *((f"name={name}", name) for name in ("1_000", "1e5", "true", "O'Brien", "Müller, J", 'a="$b"', "a#1")),
        ("remove=[José,007]", ["José", "007"]),
        ("remove=[1.50, O'Brien]", ["1.50", "O'Brien"]),
        ("remove=['a,b',c]", ["a,b", "c"]),
        ("remove=[]", []),
        ("name='007'", "007"),
        ("name=null", None),
    ],
)
def test_text_arrives_as_it_was_typed(argument, expected, shell):
    keys = cli.OmegaConf.create(shell(f"enroll {shlex.quote(argument)} --cfg job"))
    assert keys[argument.partition("=")[0]] == expected


def test_a_sweep_keeps_text_as_it_was_typed(shell):
    for name in ("007", "1e5"):
        Path(name).write_text("a b 1 target\na c 0 nontarget\n")
    shell("evaluate -m scores=007,1e5 metrics.resamples=0 out=1_000")
    assert {"0", "1", "summary.csv"} <= visible("1_000")


@pytest.mark.parametrize("name", ["Zoë, café (2).m4a", "Bob's #1 [live]=x.wav", "007", "a\\'b\\"])
def test_existing_paths_and_words_in_any_script_need_no_inner_quotes(name, shell):
    Path(name).touch()
    keys = cli.OmegaConf.create(shell(f"verify {shlex.quote(f'test={name}')} 'enroll=Zoë 王' --cfg job"))
    assert (keys.test, keys.enroll) == (name, "Zoë 王")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("verify data.channel=0", "did you mean channel"),
        ("score channel=0", "did you mean data.channel"),
        ("train tv.rnak=5", "did you mean tv.rank"),
        ("score norm=as", "--help lists them"),
        ("enroll data=known", "--help lists them. An example:\n  ivector-torch enroll data.enroll="),
    ],
)
def test_an_unknown_key_gets_a_hint_that_works(line, hint, shell):
    assert "+" not in shell(line, refused=f"no such key; {hint}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("adapt=auto", r"did you mean \+adapt or data.adapt"),
        ("+adapt=[map,iterative]", "map and iterative both set adapt.method"),
        ("+adapt=[concat,kaldi,combined]", "concat and combined both"),
        ("\"+adapt=['map', 'concat']\"", "map and concat both"),
        ("-m +adapt=[map,kaldi],[map,concat]", "map and concat both"),
        ("+adapt=[map,best]", "choose from auto"),
        ("+adapt=map,kaldi", r'"\+adapt=\[map,kaldi\]"'),
        ("norm=[z,t]", "takes one choice"),
        ("backend=[cosine,svm]", "takes one choice"),
        ("+recipe=[fast,li2014]", "takes one choice"),
    ],
)
def test_choices_that_clash_are_refused(keys, message, shell):
    shell(f"train {keys}", refused=message)


def test_every_key_and_value_in_the_manual_or_a_message_is_accepted(shell, monkeypatch):
    """By a command that has the key, from the command line to the validated options."""
    texts = [path.read_text() for path in (*ROOT.glob("docs/*.md"), *ROOT.glob("ivector_torch/**/*.py"))]
    pattern = r"(?<![\w.(=-])(\+?[a-z_]+(?:\.[a-z_]+)?)=(true|false|\[[a-z_,]+\])(?![\w(])"
    mentioned = {f"{key}={value}" for text in texts for key, value in re.findall(pattern, text)}
    mentioned |= {found for text in texts for found in re.findall(r"\+(?:adapt|recipe)=[a-z]\w+", text)}
    received, schemas, run_command = [], {}, cli.run_command

    def without_the_job(name, module):
        schemas[name] = module.Config
        run_command(name, SimpleNamespace(Config=module.Config, run=lambda config, *_: received.append(config)))

    monkeypatch.setattr(cli, "run_command", without_the_job)
    commands = sorted(path.stem for path in cli.CONF.glob("*.yaml") if path.stem != "common")
    for command in commands:
        shell(command)
        assert hasattr(received[-1], "out") == hasattr(received[-1], "overwrite")
    for argument in sorted(mentioned - {"+adapt=[a,b]"}):  # that one stands for any two
        key, _, value = argument.partition("=")
        takers = [command for command in commands if key in cli._annotations(schemas[command])]
        for command in ["train"] if key[0] == "+" else takers[:1]:
            shell(f"{command} {argument}")
            if value in ("true", "false"):
                found = cli.OmegaConf.select(cli.OmegaConf.create(dataclasses.asdict(received[-1])), key)
                assert found is (value == "true"), argument
    assert {"data.allow_commands=true", "overwrite=true", "+adapt=[channel,auto]"} <= mentioned
