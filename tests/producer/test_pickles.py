"""A pickled Producer: on its way to another process, or in a checkpoint."""

import copy
import io
import pickle
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import pytest

from runfold import Producer
from runfold.config.redis.address import without_passwords
from runfold.producer.integrations.managed import ManagedProducer
from support.delivery import complaints, run_script
from support.needs import torch
from support.pickles import RUN, unpickled
from support.servers import poll


@pytest.fixture
def url(own_server, own_rig):
    """That of a user with a password. The rig's own has none."""
    own_server.options = ["--user", "trainer", "on", ">s3cret", "~*", "+@all"]
    return own_server.start().url.replace("//", "//trainer:s3cret@")


def torch_saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue(), lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(value):
    data = pickle.dumps(value)
    return data, lambda: pickle.loads(data)


every_file = pytest.mark.parametrize("save", [pickled, torch_saved])


def users_of(server):
    return {client["user"] for client in server.client.client_list()}


def test_a_checkpoint_holds_no_password_and_takes_that_of_who_loads_it(
    own_server, url, monkeypatch
):
    monkeypatch.setenv("RUNFOLD_ALERT_WEBHOOK", "http://127.0.0.1:9/s3cret")
    with Producer("run", url=url) as producer:
        model = [producer, producer.metric("x"), producer.log_time("t")]
        data, load = torch_saved([*model, ManagedProducer("run", {"url": url})])
    assert b"s3cret" not in data
    monkeypatch.setenv("RUNFOLD_URL", url)
    loaded, *_, managed = load()
    poll(lambda: "trainer" not in users_of(own_server))
    with loaded:
        loaded.flush(0)
        poll(lambda: "trainer" in users_of(own_server))
    assert managed.options == {"url": url}


def test_a_pickle_for_another_process_keeps_the_password_and_one_for_who_knows_warns(url, caplog):
    with Producer("run", url=url) as producer:
        assert b"s3cret" in bytes(ForkingPickler.dumps(producer))
        assert copy.deepcopy(ManagedProducer("run", {"url": url})).options == {"url": url}
        assert "password" not in caplog.text
        assert b"s3cret" in pickle.dumps(producer)
    assert caplog.text.count("holds the server's password") == 1 and "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("redis://me@host/1", "redis://me@host/1"),
        ("redis://me:p%40ss@host/1", "redis://host/1"),
        ("unix://:p@/a.sock?db=2&password=p", "unix:///a.sock?db=2"),
        (
            "rediss+sentinel://h/m?sentinel_password=p&ssl_password=p&ssl_ca_certs=ca",
            "rediss+sentinel://h/m?ssl_ca_certs=ca",
        ),
    ],
)
def test_a_url_loses_its_passwords_and_nothing_else(given, public):
    assert without_passwords(given) == public


@every_file
def test_a_model_loaded_after_its_job_changes_the_run_only_at_a_named_iteration(rig, caplog, save):
    with rig.producer(0, 1, every_s=1000) as producer:
        producer.log_value("x", 1, reduce="sum")
        producer.flush(0)
        _, load = save(producer)
    for iteration in (None, 0):
        with load() as loaded:
            loaded.log_value("x", 100)
            loaded.flush(iteration)
            loaded.log_value("x", 1000)
        assert list(rig.drain().history()) == [{"x": 1 if iteration is None else 101}]
    assert sum("came from a saved file" in each for each in complaints(caplog)) == 2


@every_file
def test_a_model_loaded_while_its_job_goes_on_still_logs(rig, save):
    producer = rig.producer(0, 1)
    with save(producer)[1]() as loaded:
        loaded.log_value("x", 2, reduce="sum")
    producer.flush(0)
    assert rig.drain().get(0) == {"x": 2}


def test_a_pickle_whose_process_has_ended_changes_nothing(rig):
    run_script("""
        import pathlib, pickle, runfold

        metrics = runfold.Producer("run")
        metrics.log_value("x", 1, reduce="sum")
        pathlib.Path("model").write_bytes(pickle.dumps(metrics))
    """)
    with pickle.loads(Path("model").read_bytes()) as loaded:
        loaded.log_value("x", 100)
    assert list(rig.drain().history()) == [{"x": 1}]


@pytest.mark.parametrize(("days", "total"), [(0, 101), (2, 1)])
def test_a_pickle_from_a_live_process_logs_unless_it_is_days_old(rig, monkeypatch, days, total):
    producer = rig.producer(0, 1)
    producer.log_value("x", 1, reduce="sum")
    then = time.time() - days * 24 * 3600
    with monkeypatch.context() as patch:
        patch.setattr("runfold.producer.process.pickles.time", SimpleNamespace(time=lambda: then))
        Path("model").write_bytes(pickle.dumps(producer))
    run_script("import pickle; pickle.loads(open('model', 'rb').read()).log_value('x', 100)")
    producer.flush(0)
    assert rig.drain().get(0) == {"x": total}


@pytest.mark.parametrize("made_by", ["this release", "the first release"])
def test_a_pickled_timer_logs_through_the_producer_that_was_pickled_with_it(rig, made_by):
    rig.run = RUN
    worker = rig.producer(0, 1)
    fresh = pickle.dumps((worker, worker.log_time("time/step")))
    loaded, timer = pickle.loads(fresh) if made_by == "this release" else unpickled("timer")
    with loaded:
        with timer:
            pass
        assert loaded.peek("time/step") > 0
