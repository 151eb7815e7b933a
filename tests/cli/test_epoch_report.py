"""The epoch report of `runfold show`."""

import math

import pytest
from rich.console import Console

from runfold import EpochStats, InfoStats, TimingStats
from runfold.cli.display.epoch import epoch_report, is_epoch_field


def lines(result):
    console = Console(width=120, color_system=None)
    with console.capture() as captured:
        console.print(epoch_report(result))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_a_report_reads_as_sections_with_summaries_on_one_line_and_nans_named(rig):
    for rank, producer in enumerate(rig.ranks(2)):
        stats = EpochStats(
            epoch=3,
            info_stat=InfoStats(
                best_reward=10 + rank,
                best_reward_std=0.5,
                train_step=5000,
                timing=TimingStats(total_time=12.3456, update_speed=400),
            ),
            test_collect_stat={"n_collected_episodes": 2, "returns_stat": [10 * rank] * 2},
            training_stat={"[bold]loss": [0.25, math.nan][rank], "note": "\x1b[2J"},
        )
        producer.log_stats(stats)
        producer.log_value("other", 1)
        producer.flush(3)
    result = rig.drain().get(3)
    assert lines(result) == [
        "Epoch 3",
        "Test episodes 4",
        "return 5 ± 5 from 0 to 10, count 4",
        "Training [bold]loss 0.25 1 NaN from worker 1",
        r"note \x1b[2J",
        "Time total_time 12.35 s",
        "train_time 0 s",
        "train_time_collect 0 s",
        "train_time_update 0 s",
        "test_time 0 s",
        "update_speed 800 steps/s",
        "Totals best_reward 11 ± 0.5",
        "gradient_step 0",
        "test_episode 0",
        "test_step 0",
        "train_episode 0",
        "train_step 10,000",
    ]
    left = [name for name in result if not is_epoch_field(name)]
    assert left == ["other", "other:count", "other:pooled"]


def test_a_key_that_is_merely_called_epoch_makes_no_report():
    assert epoch_report({"epoch": 1, "loss": 2}) is None


@pytest.mark.parametrize(("given", "read"), [(math.nan, "nan"), (math.inf, "nan"), (2.5, "2.5")])
def test_a_counter_that_is_no_whole_number_leaves_the_report_readable(rig, given, read):
    info = dict(InfoStats(best_reward=3, test_step=4)) | {"train_step": given}
    producer = rig.producer(0, 1)
    producer.log_stats({"epoch": given, "info_stat": info, "training_stat": {"loss": 5}})
    producer.flush(0)
    report = rig.drain().epoch(0)
    assert (str(report.epoch), str(report.info_stat.train_step)) == (read, read)
    assert (report.info_stat.test_step, report.info_stat.timing.total_time) == (4, 0)
    assert report.training_stat == {"loss": 5}
