"""Start-up is mostly imports, so a worker and a short command load only what they use."""

import subprocess
import sys


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules))\n{code}"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    output, _, modules = printed.strip().rpartition("\n")
    return output, set(modules.split())


def test_a_worker_loads_no_library_but_numpy_msgpack_and_redis(rig):
    _, theirs = loaded_by("import numpy, msgpack, redis")
    _, ours = loaded_by(
        "from runfold import Producer\n"
        "with Producer('light', worker=0, world_size=1, config={'lr': 0.1}) as metrics:\n"
        "    metrics.log_dict({'loss': 0.5})\n"
        "    metrics.log_stats({'returns': [1.0, 2.0]})\n"
        "    metrics.flush()"
    )
    packages = {name.partition(".")[0] for name in ours - theirs} - sys.stdlib_module_names
    allowed = {"runfold", "numpy", "msgpack", "redis", "psutil", "pynvml"}  # Two read the host.
    assert {name for name in packages if not name.startswith("_")} <= allowed


def test_show_loads_no_other_command_and_no_pyarrow(rig):
    with rig.producer(0, 1) as metrics:
        metrics.log_value("loss", 0.5)
        metrics.flush()
    rig.drain()
    output, modules = loaded_by(
        f"from runfold.cli.main import main; sys.argv[1:] = 'show', {rig.run!r}; main()"
    )
    assert "loss" in output
    commands = {name for name in modules if name.startswith("runfold.cli.commands.")}
    assert commands == {"runfold.cli.commands.show"}
    assert modules & {"pyarrow", "runfold.aggregator.loop", "runfold.producer.worker"} == set()
