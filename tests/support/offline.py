"""Snapshots without a server: from a Producer that has no threads, or written by hand."""

import struct

import msgpack

from runfold import Producer
from runfold.core.merge import merge
from runfold.core.stored.text import render
from runfold.core.wire.decoder import Decoder, Invalid
from runfold.producer.batches import BatchQueue
from runfold.producer.delivery.packer import Packer
from runfold.producer.plan import Plan
from runfold.producer.process.identity import Identity
from runfold.producer.recording.recorder import Recorder
from runfold.producer.warner import Warner
from runfold.producer.worker import Worker


class _Queue(BatchQueue):
    """Whoever would wait for the packer's thread does its work instead."""

    def wait_for(self, condition):
        while self.waiting():
            self.packer.pack_next()


class _Warner(Warner):
    """A failure of the packer fails the test."""

    def of_failure(self, _, error):
        raise error


class _Worker(Worker):
    """The real recorder and packer. It stands in for the rest of delivery itself."""

    def __init__(self, identity, config):
        self.payloads, self.dropped, self.warn = [], 0, _Warner("run", identity.worker)
        self.queue, self.recorder, self.delivery = _Queue(), Recorder(), self
        self.queue.packer = Packer(
            self.queue, self, Plan(None, "run", identity, config, None), self.warn
        )
        self.queue.packer.has_joined = True
        self.tallies = self.queue.packer.tallies
        self.recorder.connect(self.queue, self.warn, lambda: None)

    def put(self, parcel, _):
        self.payloads.append(parcel.data)

    def note_dropped(self):
        self.dropped += 1


class Offline(Producer):
    def __init__(self, worker="0", *, process=None, started=1.0, config=None, **header):
        super().__init__(enabled=False)
        identity = Identity(str(worker), process or f"p{worker}", started, **header)
        self._worker = self.outbox = _Worker(identity, config)
        self._recorder = self._worker.recorder
        self._tracks = self._recorder.by_spelling

    def __repr__(self):
        return "<Offline>"

    def packed(self):
        """The snapshots of all flushes so far."""
        self.outbox.queue.wait_for(None)
        return self.outbox.payloads

    def snapshot(self, iteration=0):
        self.flush(iteration or 0)
        return self.packed()[-1]

    def result(self):
        """The fields that a flush now would give."""
        return fields_of([self.snapshot()])


def decoded(payloads):
    snapshots = Decoder().decode(payloads)
    assert not [each.reason for each in snapshots if isinstance(each, Invalid)]
    return snapshots


def fields_of(payloads):
    return merge(decoded(payloads)).fields()


def texts_of(payloads):
    """As the result's hash would hold them."""
    return {name: render(value) for name, value in fields_of(payloads).items()}


def floats(*values):
    return struct.pack(f"<{len(values)}d", *values)


def by_hand(keys=None, header=(), options=(), **parts):
    """A snapshot that owes nothing to the encoder. `keys` and `options` make its key table."""
    basics = {"worker": "0", "process": "p", "started": 1.0, "seq": 1, "time": 2.0, "iteration": 0}
    table = {"table": msgpack.packb({"keys": keys, **dict(options)})} if keys else {}
    return msgpack.packb({"v": 1, "header": basics | dict(header), **table, **parts})
