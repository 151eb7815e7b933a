"""The dashboard's table of runs: its columns, filter, order and groups, and what matters."""

import math
from itertools import product

import numpy as np
import pytest
from scipy import stats

from runfold.reader.dashboard.sweeps.cells import Cell, Row, cell_of, setting_cells
from runfold.reader.dashboard.sweeps.effects import effects, explained
from runfold.reader.dashboard.sweeps.table import TableQuery, groups, table


def row(name, config, state="finished", tags=(), iteration=9, **metrics):
    about = {":name": Cell(name), ":state": Cell(state), ":iteration": cell_of(iteration)}
    return Row(name, about | setting_cells(config), metrics, tags)


def sweep():
    fixed = {f"fixed{n}": n for n in range(8)}
    return [
        row(
            f"lr{lr}-s{seed}",
            {**fixed, "out_dir": f"/runs/{lr}/{seed}", "seed": seed, "optim": {"lr": lr}},
            loss=100 * lr + seed**2,
        )
        for lr, seed in product((0.1, 0.001), range(3))
    ]


STRANGER = row("ppo", {"env": "pong", "gamma": 0.9, "clip": 0.2, "fixed0": 7}, reward=1.0)


def ask(rows, **query):
    return table(rows, TableQuery(**query))


def names(rows, **query):
    answer = ask(rows, **query)
    assert answer["problems"] == []
    return [each["run"] for each in answer["runs"]]


def settings_shown(rows):
    return [each["title"] for each in ask(rows)["columns"] if each["kind"] == "setting"]


def test_the_swept_settings_show_beside_an_unrelated_run_and_the_rest_are_on_offer():
    assert settings_shown([STRANGER, *sweep()]) == ["optim/lr", "seed"]
    choices = ask([STRANGER, *sweep()])["choices"]
    assert choices["differing"] == len(choices["settings"]) == 14


def test_beside_several_unrelated_runs_what_is_fixed_in_a_sweep_is_not_taken_for_swept():
    others = [row(f"ppo{n}", {"env": "pong", "gamma": 0.9, "clip": n}) for n in range(3)]
    assert settings_shown([*sweep(), row("bare", {}), row("empty", {})]) == ["optim/lr", "seed"]
    assert sorted(settings_shown([*sweep(), *others])) == ["clip", "optim/lr", "seed"]


def test_settings_that_some_runs_add_to_a_shared_config_show():
    base = {"width": 8, "depth": 2, "data": "c4"}
    changes = product(({}, {"lora": {"r": 8, "alpha": 16, "bias": False}}), range(2))
    rows = [row(f"{len(more)}-{seed}", base | more | {"seed": seed}) for more, seed in changes]
    assert settings_shown(rows) == ["lora/r", "lora/alpha", "lora/bias", "seed"]


def test_a_setting_that_one_ablation_changes_shows():
    base = {"dropout": 0.1, "norm": True, "width": 8}
    changes = {}, {"dropout": 0}, {"norm": False}, {"extra": 1}
    rows = [row(str(n), base | change) for n, change in enumerate(changes)]
    assert sorted(settings_shown(rows)) == ["dropout", "extra", "norm"]


def test_every_value_has_a_text_of_its_own():
    values = [2**63 + 1, 2**63 + 2, 10**400, 1, "1", '"1"', True, "true", None, "null", "", " "]
    values += [math.nan, "nan", [1], "[1]", ["1"], "a", "a ", "a\n", "a\\n", 0.1, 0.1 + 1e-17 * 2]
    rows = [row(str(n), {"x": value}) for n, value in enumerate(values)]
    texts = [each["cells"][0] for each in ask(rows, columns=["x"])["runs"]]
    assert texts[:2] + texts[3:5] == ["9223372036854775809", "9223372036854775810", "1", '"1"']
    assert len(set(texts)) == len(ask(rows, by=["x"])["groups"]) == len(values)
    assert names(rows, where="x=1") == ["3"]
    assert names(rows, where='x="1"') == names(rows, where="x=“1”") == ["4"]
    assert names(rows, where=f"x>{2**63 + 1}", sort="x") == ["1", "2"]
    [axis] = effects(rows, [":config/x"], "loss")["settings"]
    assert len(set(axis["places"])) == len(values)


@pytest.mark.parametrize(
    ("descending", "first"), [(False, ["low", "high"]), (True, ["high", "low"])]
)
def test_nans_and_runs_without_the_key_come_last_either_way(descending, first):
    values = {"nan": math.nan, "inf": -math.inf, "high": 2.0, "low": -1.0}
    rows = [row("none", {}), *(row(name, {}, loss=value) for name, value in values.items())]
    query = {"sort": "loss", "descending": descending, "columns": ["loss"]}
    assert names(rows, **query) == [*first, "nan", "inf", "none"]
    assert [each["cells"] for each in ask(rows, **query)["runs"][2:]] == [["nan"], ["-inf"], [None]]
    in_groups = ask(rows, by=["name"], **query)["groups"]
    assert [each["name"] for each in in_groups] == [*first, "inf", "nan", "none"]


@pytest.mark.parametrize("descending", [False, True])
def test_a_run_that_diverged_is_marked_and_not_first_by_its_best_value(descending):
    ends = {"lost": (math.nan, 0.0), "a": (2.0, 1.0), "b": (3.0, 2.0), "blown": (math.inf, 9.0)}
    rows = [
        row(name, {"n": at}, **{"loss": last, "loss:best_min": lowest})
        for at, (name, (last, lowest)) in enumerate(ends.items())
    ]
    query, step = {"sort": "loss:best_min", "descending": descending}, 1 - 2 * descending
    expected = [*["a", "b"][::step], *["lost", "blown"][::step]]
    answer = ask(rows, by=["name"], metric="loss:best_min", **query)
    assert [each["run"] for each in answer["runs"]] == expected
    assert [each["name"] for each in answer["groups"]] == expected
    for lines in (answer["runs"], answer["groups"]):
        assert [each["diverged"] for each in lines] == [[], [], *[["loss:best_min"]] * 2]
    assert answer["columns"][0]["id"] == "loss:best_min"
    assert answer["effects"]["metric"]["places"] == [*[0, 1][::step], None, None]


FILTERED = [
    row("a-2", {"lr": 0.001, "opt": "adam w", "amp": True, "dims": [1, 2]}, loss=1.0),
    row("a-10", {"lr": 0.01, "opt": "sgd"}, "failed", ("base", "7"), loss=math.nan),
    row("wd=0.1_b", {"lr": 0.1}, loss=3.0),
]


@pytest.mark.parametrize(
    ("where", "found"),
    [
        ("A-", [0, 1]),
        ("a-?", [0]),
        ("lr=1e-3", [0]),
        ("config/lr >= .01  state != failed", [2]),
        ("opt='adam w' amp=True dims=[1, 2]", [0]),
        ("opt!=sgd", [0, 2]),
        ("loss<5", [0, 2]),
        ("loss=nan", [1]),
        ("tag=7", [1]),
        ("wd=0.1", [2]),
        ("lr>5", []),
    ],
)
def test_a_filter_is_read_as_people_type_it(where, found):
    assert names(FILTERED, where=where) == [FILTERED[at].name for at in found]


@pytest.mark.parametrize(
    ("query", "problem"),
    [
        ({"where": "lrr=1"}, "no run has a setting or key 'lrr'; did you mean 'lr'?"),
        ({"where": "a-11*"}, "no run matches 'a-11*'; did you mean 'a-10'"),
        ({"where": "opt=adam"}, "no run has opt=adam; it is adam w, sgd"),
        ({"where": "lr<"}, "lr< needs a value"),
        ({"where": "lr<low"}, "< needs a number, not low"),
        ({"sort": "los"}, "did you mean 'loss'?"),
        ({"columns": ["config/otp"]}, "did you mean 'opt'?"),
        ({"by": ["Lr"]}, "did you mean 'lr'?"),
        ({"metric": "losss"}, "did you mean 'loss'?"),
    ],
)
def test_what_matches_nothing_names_what_is_near(query, problem):
    [found] = ask(FILTERED, **query)["problems"]
    assert problem in found


def test_a_path_may_have_dots_and_names_sort_by_their_numbers():
    assert names(sweep(), where="optim.lr=0.1 seed=2") == ["lr0.1-s2"]
    assert names(FILTERED, sort=":name") == ["a-2", "a-10", "wd=0.1_b"]


def test_seeds_are_grouped_with_scipys_interval_and_a_lone_run_has_none():
    rows = [*sweep(), STRANGER]
    rows[0] = row(rows[0].name, {}, iteration=3, loss=10.0)
    rows[0].cells.update({c: v for c, v in sweep()[0].cells.items() if "config" in c})
    found = ask(rows, by=[":seeds"], columns=["loss", "reward"], sort="loss")["groups"]
    assert [(each["name"], len(each["runs"]), each["shorter"]) for each in found] == [
        ("optim/lr=0.001", 3, 0),
        ("optim/lr=0.1", 3, 1),
        ("ppo", 1, 0),
    ]
    values = [10, 11, 14]
    ends = stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
    assert list(map(float, found[1]["cells"][0]["interval"])) == pytest.approx(ends)
    assert found[2]["cells"] == [None, {"text": "1", "runs": 1, "interval": None}]


def test_models_that_each_ran_once_do_not_pass_for_seeds():
    rows = [row(name, {"model_name": name, "seed": 0}) for name in ("bert", "gpt", "t5")]
    assert len(groups(rows, [":seeds"])["groups"]) == 3


def test_overlaid_runs_still_show_if_what_they_are_grouped_by_is_unknown():
    answer = groups(sweep(), ["sed"])
    assert (len(answer["groups"]), len(answer["problems"])) == (6, 1)


@pytest.mark.parametrize("seed", range(5))
def test_what_a_setting_explains_is_the_effect_size_of_scipys_kruskal_wallis_test(seed):
    random = np.random.default_rng(seed)
    levels = random.integers(0, 4, 40) * 1.0
    values = (levels + random.normal(size=40)).round()
    h = stats.kruskal(*(values[levels == level] for level in range(4))).statistic
    assert explained(values, levels) == pytest.approx((h - 4 + 1) / (40 - 4))


def test_the_setting_that_matters_leads_in_a_random_search_with_a_diverged_run():
    random = np.random.default_rng(0)
    drawn = [{"wd": random.random(), "lr": 10 ** random.uniform(-5, -1)} for _ in range(60)]
    rows = [row(str(n), c, loss=(math.log10(c["lr"]) + 3) ** 2) for n, c in enumerate(drawn)]
    rows += [row("huge", drawn[0], loss=1e300), row("nan", {"wd": 0.5}, loss=math.nan)]
    found = ask(rows, metric="")["effects"]
    lr, wd = found["settings"]
    assert (lr["title"], lr["explains"] > 0.6, wd["explains"] < 0.1) == ("lr", True, True)
    assert [text for _, text in lr["ticks"]] == ["not set", "0.0001", "0.001", "0.01"]
    assert [text for _, text in wd["ticks"]] == ["0.2", "0.4", "0.6", "0.8"]
    assert found["metric"]["places"][-2:] == [1, None]


@pytest.mark.parametrize(
    "values", [[], [0.0], [-1.7e308, 1.7e308], [5e-324, 1e-323], [1, 1 + 2e-16]]
)
def test_any_values_have_places_on_the_axis(values):
    rows = [row(str(n), {"n": n}, loss=value) for n, value in enumerate(values)]
    metric = effects(rows, [":config/n"], "loss")["metric"]
    assert all(0 <= place <= 1 for place in metric["places"] + [p for p, _ in metric["ticks"]])
