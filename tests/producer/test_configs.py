"""Whatever kind of object holds a run's hyperparameters, its structure is kept."""

import argparse
import dataclasses
import json
import types
from collections import namedtuple
from pathlib import PurePosixPath

import attrs
import ml_collections
import pydantic
import pydantic.v1
import pytest
from omegaconf import OmegaConf

from runfold.producer.recording.configs import config_text

PLAIN = {"lr": 0.5, "model": {"layers": [64, 32], "act": "relu"}}


@dataclasses.dataclass
class AsDataclass:
    layers: tuple = (64, 32)
    act: str = "relu"
    token: str = dataclasses.field(default="s3cret", repr=False)


@attrs.define
class AsAttrs:
    layers: tuple = (64, 32)
    act: str = "relu"
    token: str = attrs.field(default="s3cret", repr=False)


class AsModel(pydantic.BaseModel):
    layers: list[int] = [64, 32]
    act: str = "relu"
    token: str = pydantic.Field("s3cret", exclude=True)


class AsOldModel(pydantic.v1.BaseModel):
    layers: tuple = (64, 32)
    act: str = "relu"
    token: str = pydantic.v1.Field("s3cret", exclude=True)


class ModelConfig:
    layers = (64, 32)
    _token = "s3cret"

    def __init__(self):
        self.act = "relu"

    def build(self):
        raise NotImplementedError


@dataclasses.dataclass
class Masking:
    token: str = "s3cret"

    def to_dict(self):
        return PLAIN["model"]


MODELS = [
    *(AsDataclass(), AsAttrs(), AsModel(), AsOldModel(), ModelConfig(), Masking()),
    type("Hyperparameters", (ModelConfig,), {})(),
    argparse.Namespace(**PLAIN["model"]),
    types.SimpleNamespace(**PLAIN["model"]),
    namedtuple("Model", "layers act")(**PLAIN["model"]),
    OmegaConf.create(PLAIN["model"]),
    ml_collections.ConfigDict(PLAIN["model"]),
    ml_collections.FrozenConfigDict(PLAIN["model"]),
]


def kept(config):
    return json.loads(config_text(config))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_config_object_keeps_its_structure_alone_or_inside_another_and_withholds_the_same(model):
    assert kept(model) == PLAIN["model"]
    assert kept(argparse.Namespace(lr=0.5, model=model)) == PLAIN
    assert kept({"stages": [model]}) == {"stages": [PLAIN["model"]]}


def test_a_class_may_be_a_config_itself():
    assert kept(ModelConfig) == {"layers": [64, 32]}


def test_a_leaf_that_cannot_be_read_becomes_text(rig):
    written = {"lr": 0.5, "ckpt": "???", "same": "${lr}", "paths": ["${nowhere}", 1]}
    rig.producer(0, 1, config=OmegaConf.create(written)).flush(0)
    assert rig.drain().config() == written | {"same": 0.5}

    class Settings:
        lr = 0.5
        steps = property(lambda self: 1 // 0)

    assert kept(Settings()) == {"lr": 0.5, "steps": "<unreadable: ZeroDivisionError>"}


def test_what_is_no_config_stays_text_and_is_not_looked_into():
    class Dataset:
        rows = "many"

        def to_dict(self):
            return {"rows": self.rows}

        def __str__(self):
            return "a data set"

    config = {"data": Dataset(), "out": PurePosixPath("/a"), "key": pydantic.SecretStr("s3cret")}
    assert kept(config) == {"data": "a data set", "out": "/a", "key": "**********"}
    assert kept({"tags": {"b", "a"}}) == {"tags": ["a", "b"]}


def test_an_object_that_holds_itself_or_too_much_is_text():
    loop = types.SimpleNamespace()
    loop.parent = loop
    assert kept(loop) == {"parent": "namespace(parent=namespace(...))"}
    large = types.SimpleNamespace(rows=range(10**12))
    assert kept({"data": large}) == {"data": str(large)}


@pytest.mark.parametrize("config", ["lr=0.5", [1, 2], 3])
def test_what_has_no_fields_is_refused(config):
    with pytest.raises(TypeError, match="config must be a mapping or an object with fields"):
        config_text(config)
