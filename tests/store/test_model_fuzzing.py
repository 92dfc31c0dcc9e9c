"""Changed models with correct checksums reach the code that builds a model: each works, or is refused by name."""

import copy
import json
import math
import os
import random
import zlib

import pytest
import safetensors.torch
import torch
from make_stored_fixture import AUDIO, STORED

from ivector_torch import InputError, IVectorSystem
from ivector_torch.store import models

CASES = int(os.environ.get("IVECTOR_TORCH_TEST_FUZZ", "150")) // 6  # per subsystem
VALUES = [None, True, False, 0, 1, -1, 3, 0.5, 1e-300, 1e300, 10**6, 10**12, 10**400, math.nan, "", "llr", [], [1], {}]
TENSOR_CHANGES = [
    lambda t: t[:0],
    lambda t: t[:1],
    lambda t: t[:-1],
    lambda t: t[..., :1],
    lambda t: t[..., :-1],
    lambda t: t[None],
    lambda t: t.flatten(),
    lambda t: t.flatten()[0],
    lambda t: t.transpose(0, -1),
    lambda t: torch.cat([t, t], -1),
    lambda t: t.new_empty(0, 2**40),
    lambda t: -t,
    lambda t: t * 0,
    lambda t: t + 1000,
    *(lambda t, value=value: t.double().index_fill(0, torch.tensor(0), value).to(t) for value in (math.nan, math.inf)),
    *(lambda t, factor=factor: (t * factor).to(t) for factor in (1e-30, 1e30)),
    *(lambda t, dtype=dtype: t.to(dtype) for dtype in (torch.half, torch.float, torch.double, torch.long, torch.bool)),
]


def nodes(tree):
    """Every (dictionary, key) in the description of a subsystem."""
    for key, value in tree.items():
        yield tree, key
        if isinstance(value, dict):
            yield from nodes(value)
        for item in value if isinstance(value, list) else ():
            yield from nodes(item) if isinstance(item, dict) else ()


def mutate(tree, tensors, generator):
    places = list(nodes(tree))
    names = [node[key] for node, key in places if key == "tensor"]
    (node, key), kind = generator.choice(places), generator.randrange(10)
    if kind < 4:
        name, change = generator.choice(names), generator.randrange(len(TENSOR_CHANGES))
        tensors[name] = TENSOR_CHANGES[change](torch.atleast_1d(tensors[name])).contiguous()
        return f"change {change} to {name}"
    if kind < 8:
        node[key] = generator.choice(list(models.TYPES) if key == "type" else VALUES)
    elif kind < 9:
        other, other_key = generator.choice(places)
        node[key] = copy.deepcopy(other[other_key])
    else:
        del node[key]
    return f"{node.get('type')}.{key} = {node.get(key, 'deleted')!r:.80}"


def write(folder, description, tree, tensors):
    content, key = safetensors.torch.save(tensors), "subsystems" if description["format_version"] == 1 else "system"
    tree = [tree] if key == "subsystems" else tree
    checksums = {"crc32": zlib.crc32(content), f"{key}_crc32": models._checksum(tree)}
    (folder / description["tensors"]).write_bytes(content)
    (folder / "model.json").write_text(json.dumps(description | checksums | {key: tree}))


def samples():
    """Every part of the newest format as a system of its own, and the one that is migrated from version 1."""
    folder = STORED / f"version{models.FORMAT_VERSION}/model"
    whole = models.read_description(folder)["system"]
    subsystems = iter(whole["subsystems"])
    for index, combiner in enumerate(whole["combiner"]["parts"]):
        own = [next(subsystems) for _ in combiner.get("parts") or [combiner]]
        if "user_module" not in json.dumps(own):
            tree = whole | {"subsystems": own, "combiner": combiner}
            yield pytest.param(folder, tree, id=f"{index}-{own[0]['scorer']['type']}")
    network = folder.with_name("network")
    yield pytest.param(network, models.read_description(network)["system"], id="adapted-network")
    yield pytest.param(
        STORED / "version1/model", models.read_description(STORED / "version1/model")["system"][0], id="1"
    )


@pytest.mark.parametrize(("folder", "tree"), list(samples()))
def test_a_changed_model_works_or_is_refused(folder, tree, tmp_path):
    description = models.read_description(folder)
    stored = safetensors.torch.load_file(folder / description["tensors"])
    tensors = {node[key]: stored[node[key]] for node, key in nodes(tree) if key == "tensor"}
    generator, outcomes, faults = random.Random(json.dumps(tree)), set(), []
    write(tmp_path, description, tree, tensors)
    assert math.isfinite(IVectorSystem.load(tmp_path).verify(*AUDIO))
    for _ in range(CASES):
        changed = copy.deepcopy(tree), dict(tensors)
        change = mutate(*changed, generator)
        write(tmp_path, description, *changed)
        try:
            assert math.isfinite(IVectorSystem.load(tmp_path).verify(*AUDIO))
            outcomes.add("works")
        except InputError as error:
            assert "checksum" not in str(error)
            outcomes.add("refused")
        except Exception as error:
            faults.append(f"{change}: {error!r:.200}")
    assert not faults, "\n".join(faults)
    assert "refused" in outcomes
