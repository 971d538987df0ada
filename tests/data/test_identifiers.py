"""A column through which a model would memorise the target is an error; real features are not."""

import numpy as np
import pandas as pd
import pytest

from lightning_bio.data import Series, Table
from lightning_bio.data.table import _read_file_cached
from lightning_bio.errors import InputError

ID_FORMATS = {
    "text": lambda subjects: [f"S_{subject:04}" for subject in subjects],
    "consecutive": lambda subjects: subjects + 1001,
    "sparse": lambda subjects: 10**6 + subjects * 7919 + subjects**2,
}
VISIT_COUNTS = {
    "2 visits": [2] * 100,
    "20 visits": [20] * 40,
    "unequal visits": [1, 2, 3, 7, 20] * 16,
    "many subjects": [2] * 1100,
}


def build_visits(visit_counts, id_format="text", is_regression=False, is_sorted=False):
    """Return a table whose target depends only on the subject in the column `code`.

    If `is_sorted`, the subjects are numbered in the order of their targets.
    """
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(len(visit_counts)), visit_counts)
    effects = rng.normal(size=len(visit_counts))
    if is_sorted:
        effects = np.sort(effects)
    noise = rng.normal(size=(2, len(subjects)))
    y = effects[subjects] + noise[0] / 2 if is_regression else effects[subjects] > 0
    frame = pd.DataFrame({"code": ID_FORMATS[id_format](subjects), "noise": noise[1], "y": y})
    return frame.sample(frac=1, random_state=0)


def get_feature_columns(frame, **options):
    data = Table(frame, "y", **options)
    data.setup("fit")
    return [column["name"] for column in data.encoding["columns"]]


@pytest.mark.slow
@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("id_format", ID_FORMATS)
@pytest.mark.parametrize("design", VISIT_COUNTS)
def test_subject_id_is_an_error_that_names_the_options(design, id_format, is_regression):
    frame = build_visits(VISIT_COUNTS[design], id_format, is_regression)
    with pytest.raises(InputError, match=r"'code'.*data\.group.*data\.ignore.*data\.keep"):
        get_feature_columns(frame)


@pytest.mark.slow
@pytest.mark.parametrize("id_format", ID_FORMATS)
@pytest.mark.parametrize("visit_counts", [[4] * 100, [2, 20, 9] * 20], ids=["equal", "unequal"])
def test_subject_id_ordered_by_class_needs_group_ignore_or_keep(visit_counts, id_format):
    frame = build_visits(visit_counts, id_format, is_sorted=True)
    with pytest.raises(InputError, match="'code'"):
        get_feature_columns(frame)
    assert get_feature_columns(frame, group="code") == ["noise"]
    assert get_feature_columns(frame, ignore="code") == ["noise"]
    assert get_feature_columns(frame, keep="code") == ["code", "noise"]


def test_subject_id_that_restarts_with_each_visit_is_an_error_before_it_is_stored():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"code": np.arange(100), "y": rng.integers(2, size=100)})
    frame = pd.concat([frame] * 4).assign(noise=rng.normal(size=400))
    with pytest.raises(InputError, match=r"'code'.* 100 "):
        _ = Table(frame, "y").parquet


@pytest.mark.slow
@pytest.mark.parametrize("missing_sign", ["many values", "predicts the target"])
def test_id_like_name_substitutes_for_either_other_sign(missing_sign):
    if missing_sign == "many values":
        frame = build_visits([20] * 10)
    else:
        frame = build_visits([4] * 100).assign(y=np.arange(400) % 2)

    assert get_feature_columns(frame) == ["code", "noise"]
    with pytest.raises(InputError, match="'Patient ID'"):
        get_feature_columns(frame.rename(columns={"code": "Patient ID"}))


def test_error_names_the_id_and_not_an_attribute_of_the_subject():
    frame = build_visits([4] * 100, "consecutive")
    frame.insert(0, "height", 150 + frame["code"] * 7 % 60)
    with pytest.raises(InputError, match=r"'code'.* 100 "):
        get_feature_columns(frame)
    assert get_feature_columns(frame, keep="code") == ["height", "code", "noise"]


@pytest.mark.slow
@pytest.mark.parametrize(("region_count", "row_count"), [(5, 60), (12, 20), (40, 100)])
def test_category_that_predicts_the_target_is_a_feature(region_count, row_count):
    frame = build_visits([row_count] * region_count, is_regression=True)
    assert get_feature_columns(frame) == ["code", "noise"]


def test_oversampled_rows_do_not_make_a_measurement_an_id():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"income": rng.integers(10**5, size=100), "noise": rng.normal(size=100)})
    frame["y"] = rng.integers(2, size=100)
    assert get_feature_columns(pd.concat([frame] * 3)) == ["income", "noise"]


@pytest.mark.slow
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    "y",
    [np.arange(200) >= 100, np.repeat(list("badc"), 50), np.linspace(0, 9, 200) ** 2],
    ids=["two classes", "four classes", "regression"],
)
def test_serial_number_of_rows_sorted_by_target_is_an_error_unless_kept(y, direction):
    rng = np.random.default_rng(0)
    serial = 10**6 + rng.integers(100, 3000, 200).cumsum()
    frame = pd.DataFrame({"accession": serial[::direction], "noise": rng.normal(size=200), "y": y})
    with pytest.raises(InputError, match=r"'accession'.*serial number"):
        get_feature_columns(frame)
    assert get_feature_columns(frame, keep="accession") == ["accession", "noise"]


def test_measurement_by_which_the_table_is_sorted_is_a_feature():
    rng = np.random.default_rng(0)
    income = np.sort(rng.choice(10**6, 300, replace=False))
    age = np.sort(rng.integers(20, 80, 1000))
    weight = np.sort(rng.normal(70, 9, 300))
    for x, y in [
        (income, income + rng.normal(0, 10**5, 300) > 500_000),
        (income, income + rng.normal(0, 10**4, 300)),
        (age, age > 50),
        (weight, weight > 70),
    ]:
        assert get_feature_columns(pd.DataFrame({"x": x, "y": y})) == ["x"]


def test_cumulative_column_of_a_series_is_a_feature():
    totals = np.random.default_rng(0).integers(100, 3000, (200, 2)).cumsum(0)
    data = Series(pd.DataFrame(totals, columns=["visitors", "y"]), "y")
    data.setup("fit")
    assert data.feature_names == ["visitors", "y"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y-%m", None]
)
def test_repeated_dates_are_an_error_unless_kept(date_format):
    dates = pd.date_range("2023-01-06", periods=10, freq="31D").repeat(10)
    frame = pd.DataFrame(np.random.default_rng(0).random((100, 2)), columns=["price", "y"])
    frame["day"] = dates.strftime(date_format) if date_format else dates
    with pytest.raises(InputError, match=r"'day'.*dates"):
        get_feature_columns(frame)
    assert get_feature_columns(frame, keep="day") == ["price", "day"]


@pytest.mark.slow
@pytest.mark.parametrize("levels", [["10-14", "15-19"], ["1.2.3", "1.3.0"], ["may", "june"]])
def test_categories_that_resemble_dates_are_features(levels):
    assert get_feature_columns(pd.DataFrame({"x": levels * 9, "y": [0, 1] * 9})) == ["x"]


def test_checkpoint_from_before_the_check_predicts_tests_and_resumes(cli, monkeypatch):
    build_visits([4] * 50).to_csv("visits.csv", index=False)
    command = "fit --model MLP --data Table --data.path=visits.csv --data.target=y"
    with monkeypatch.context() as patch:
        patch.setattr("lightning_bio.data.table.check_no_identifiers", lambda *_, **__: None)
        (run,) = cli.run(command, "--trainer.max_epochs=1")
    # A new process would not have cached the result of the patched check.
    monkeypatch.setattr("lightning_bio.config.builders._data_cache", {})
    _read_file_cached.cache_clear()

    assert "'code'" in cli.invoke(command).stderr
    for arguments in ("test", "predict --input visits.csv", "fit --trainer.max_epochs=2"):
        result = cli.invoke(arguments, "--ckpt_path", run["run_id"])
        assert result.exit_code == 0, result.stderr


def test_repeated_text_index_is_an_error_unless_it_is_named():
    frame = build_visits([4] * 40).set_index("code").rename_axis(None)
    with pytest.raises(InputError, match="rename_axis"):
        Table(frame, "y")
    assert get_feature_columns(frame.rename_axis("subject"), group="subject") == ["noise"]


@pytest.fixture
def named_visits():
    """Visits with row names such as `S_0001_3`."""
    frame = build_visits([6] * 40)
    frame["code"] += "_" + frame.groupby("code").cumcount().astype(str)
    return frame


def test_row_names_with_a_subject_prefix_are_an_error_unless_ignored(named_visits):
    with pytest.raises(InputError, match=r"'code'.* 40 "):
        get_feature_columns(named_visits)
    assert get_feature_columns(named_visits, ignore="code") == ["noise"]


def test_row_names_whose_prefix_does_not_predict_the_target_are_dropped(named_visits):
    assert get_feature_columns(named_visits.assign(y=named_visits["noise"] > 0)) == ["noise"]
