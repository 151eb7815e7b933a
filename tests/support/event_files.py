"""Event files made with TensorBoard's own framing, and what its two readers find in them."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import grpc
import tensorboard_data_server
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.data.proto import data_provider_pb2, data_provider_pb2_grpc
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

from support.needs import need

EPOCH = 1.7e9


class EventLog:
    """One file. Each call is on the disk when it returns, a second later than the one before."""

    def __init__(self, folder, number=0, purge_step=None):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path = Path(folder, f"events.out.tfevents.{int(EPOCH) + number}.host")
        self.time = EPOCH + 10_000 * number
        self.write(Event(file_version="brain.Event:2"))
        if purge_step is not None:
            self.write(Event(step=purge_step, session_log=SessionLog(status=SessionLog.START)))

    def write(self, event):
        event.wall_time = self.time = self.time + 1
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def summary(self, summary, step):
        self.write(Event(step=step, summary=summary))

    def scalar(self, tag, value, step, as_tensor=False):
        plain = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        self.summary(scalar_pb(tag, value) if as_tensor else plain, step)


def read_in_python(folder):
    """Tag → [(step, time, value)]. It heeds each `purge_step` but the first, and keeps the rest."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    found = {
        tag: [
            (e.step, e.wall_time, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
    }
    return {tag: points for tag, points in found.items() if points}


@contextmanager
def data_server(logdir, scratch):
    """The reader that the `tensorboard` command uses, once it has loaded all. Yields its port."""
    program = need(tensorboard_data_server.server_binary(), "TensorBoard's data server")
    port_file = Path(scratch, "data-server-port")
    command = [program, f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--verbose"]
    command += [f"--port-file={port_file}", "--reload=once", "--samples-per-plugin=scalars=all"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Finished load cycle" in line for line in server.stderr)
            yield int(port_file.read_text())
        finally:
            server.kill()


def read_by_server(logdir, scratch):
    """Run → tag → [(step, time, value)]. A tag that goes back drops its later points."""
    request = data_provider_pb2.ReadScalarsRequest()
    request.plugin_filter.plugin_name, request.downsample.num_points = "scalars", 10**6
    options = [("grpc.enable_http_proxy", 0)]
    with (
        data_server(logdir, scratch) as port,
        grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel,
    ):
        stub = data_provider_pb2_grpc.TensorBoardDataProviderStub(channel)
        reply = stub.ReadScalars(request, timeout=60, wait_for_ready=True)
    return {
        run.run_name: {
            tag.tag_name: list(zip(tag.data.step, tag.data.wall_time, tag.data.value, strict=True))
            for tag in run.tags
        }
        for run in reply.runs
    }
