"""A window holds consecutive time steps of one series, and no split trains on a later step."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_bio.data import Series
from lightning_bio.errors import InputError
from tests.data.table_support import encode_source

VALUES = np.arange(200) + 0.5
DAYS = pd.date_range("2000-01-03", periods=200)
MONTHS = pd.period_range("2000-01", periods=200, freq="M")
QUARTERS = pd.period_range("1970Q1", periods=200, freq="Q")
BUSINESS_DAYS = pd.bdate_range("2000-01-03", periods=200)


def make_panel(spans=((0, 100), (0, 100), (0, 100))):
    """Return a series for each range in `spans`, with the target 1,000 × series + time step."""
    frames = []
    for index, span in enumerate(spans):
        steps = np.arange(*span)
        columns = {"store": f"s{index}", "date": DAYS[steps], "y": 1000 * index + steps + 0.5}
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def get_windows(data):
    """Return the last feature's windows for each stage of `data`, each followed by its target."""
    return [
        torch.cat([samples.x[samples.rows, :, -1], samples.y[samples.rows]], 1)
        for samples in data.samples.values()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"folds": 3, "fold": 1}, {"test_folds": 3, "test_fold": 1}]
)
@pytest.mark.parametrize("order", ["stacked", "interleaved", "shuffled"])
def test_several_series_are_windowed_separately_and_split_at_one_time(options, order):
    frame = make_panel([(0, 150), (60, 200), (30, 90), (197, 200)])
    if order == "interleaved":
        frame = frame.sort_values("date")
    elif order == "shuffled":
        frame = frame.sample(frac=1, random_state=0)
    data = Series(frame, "y", 4, 3, series_id="store", scaling="none", **options)
    train, val, test = get_windows(data)

    assert torch.cat([train, val, test]).diff().unique(dim=0).tolist() == [[1, 1, 1, 3]]
    assert (train[:, -1] % 1000).max() <= (val[:, -2] % 1000).min()
    assert (val[:, -1] % 1000).max() <= (test[:, -2] % 1000).min()
    assert torch.equal(data.predict_last_value(data.samples["test"])[:, 0].float(), test[:, -1] - 3)
    if not options:
        assert test[:, -1].tolist() == (1000 + VALUES[160:]).tolist()


def test_missing_value_is_not_filled_from_another_series():
    frame = make_panel().assign(region="north")
    frame.loc[100, "y"] = np.nan
    data = Series(frame, "y", 2, series_id=["region", "store"], scaling="none")
    first_windows = get_windows(data)[0][:3, 0].tolist()
    training_mean = frame.y[frame.date <= DAYS[62]].mean()
    assert first_windows == pytest.approx([0.5, training_mean, 2000.5])


@pytest.mark.slow
@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["store", "date"], {}),
        (["number", "date"], {"time": ["date", "number"]}),
        (["number", "date"], {"time": ["number", "date"]}),
        (["store", "date"], {"time": ["date", "store"]}),
        (["number", "ds"], {}),
        (["number", "year"], {}),
        (["number", "n"], {}),
        (["store", "week"], {}),
        (["unique_id"], {}),
    ],
)
def test_long_format_table_without_series_id_is_an_error(columns, options, is_interleaved):
    frame = make_panel()
    number, step = np.divmod(np.arange(300), 100)
    frame = frame.assign(number=number, unique_id=number, ds=step, n=step, week=step)
    frame["year"] = 1900 + step
    if is_interleaved:
        frame = frame.sort_values(["date", "number"])
    with pytest.raises(InputError, match="series_id"):
        Series(frame[[*columns, "y"]], "y", **options).setup("fit")


def test_series_are_aligned_by_a_counter_only_if_time_names_it():
    frame = make_panel([(0, 100), (50, 150)])
    frame = frame.assign(n=frame.y % 1000).drop(columns="date")
    with pytest.raises(InputError, match=r"'n'.*--data\.time"):
        Series(frame, "y", series_id="store").setup("fit")
    test = Series(frame, "y", series_id="store", time="n").samples["test"]
    assert test.y.flatten().tolist() == (1000 + VALUES[120:150]).tolist()


def test_repeated_years_with_month_names_are_one_series():
    frame = pd.DataFrame({"Year": MONTHS.year, "Month": MONTHS.strftime("%b"), "y": VALUES})
    assert Series(frame, "y").samples["test"].y.flatten().tolist() == VALUES[160:].tolist()


CALENDARS = {
    "days": {"date": DAYS},
    "CJK days": {"date": DAYS.strftime("%Y年%m月%d日")},
    "integer days": {"date": DAYS.strftime("%Y%m%d").astype(int)},
    "day columns": {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
    "business days": {"date": BUSINESS_DAYS},
    "holidays": {"date": pd.bdate_range("2000-01-03", periods=204).delete([9, 10, 50, 77])},
    "weeks": {"Week": pd.date_range("2000-01-03", periods=200, freq="7D").strftime("%G-W%V")},
    "week numbers": {"week": np.arange(200)},
    "months": {"Period": MONTHS},
    "month ends": {"date": MONTHS.strftime("%d/%m/%Y")},
    "month starts": {"date": MONTHS.strftime("01/%m/%Y")},
    "month codes": {"Period": MONTHS.strftime("%YM%m")},
    "integer months": {"period": MONTHS.strftime("%Y%m").astype(int)},
    "quarters": {"Quarter": QUARTERS.strftime("%Y Q%q")},
    "quarters first": {"Quarter": QUARTERS.strftime("Q%q %Y")},
    "steps": {"t": np.arange(200) / 10},
}


@pytest.mark.slow
@pytest.mark.parametrize("calendar", CALENDARS)
def test_descending_calendar_is_sorted_and_loses_only_the_windows_across_a_gap(calendar):
    frame = pd.DataFrame({**CALENDARS[calendar], "y": VALUES})[::-1].drop(range(100, 110))
    windows = torch.cat(get_windows(Series(frame, "y", 4, scaling="none")))

    assert len(windows) == (100 - 4) + (90 - 4)
    assert windows.diff().unique().tolist() == [1]


def test_weekends_and_holidays_are_not_gaps():
    frame = pd.DataFrame({**CALENDARS["holidays"], "y": VALUES})
    assert len(torch.cat(get_windows(Series(frame, "y", 4)))) == 200 - 4


@pytest.mark.slow
def test_missing_hour_is_a_gap_unless_max_gap_allows_it():
    frame = pd.DataFrame({"date": DAYS[:9].repeat(24)[:200], "hour": np.arange(200) % 24})
    frame = frame.assign(y=VALUES).drop(range(10, 200, 10))
    options = {"time": ["date", "hour"], "scaling": "none"}
    assert torch.cat(get_windows(Series(frame, "y", 4, **options))).diff().unique().tolist() == [1]
    with pytest.raises(InputError, match="max_gap"):
        Series(frame, "y", 12, **options).setup("fit")
    assert len(torch.cat(get_windows(Series(frame, "y", 12, max_gap=1, **options)))) == 181 - 12


def test_descending_times_of_an_unknown_format_are_an_error():
    frame = pd.DataFrame({"when": [f"FY{1800 + n}" for n in range(200)], "y": VALUES})
    with pytest.raises(InputError, match=r"'when'.*'FY1999'"):
        Series(frame[::-1], "y").setup("fit")


@pytest.mark.slow
@pytest.mark.parametrize("index", [DAYS, DAYS.date, MONTHS, DAYS.strftime("%Y-%m-%d")])
@pytest.mark.parametrize("name", ["y", None])
def test_pandas_series_is_sorted_by_its_index(index, name):
    values = pd.Series(VALUES, index, name=name)[::-1]
    data = Series(values, "y", 3, scaling="none")
    assert data.samples["test"].y.flatten().tolist() == VALUES[160:].tolist()
    windows, labels = data.read_inputs(values, data.input_shape)
    assert data.encode(windows)[-1].flatten().tolist() == VALUES[-3:].tolist()
    assert labels[-1] == index[-1]


@pytest.mark.parametrize("is_file", [False, True])
def test_empty_row_is_a_time_step(is_file):
    frame = pd.DataFrame({"y": np.where(np.arange(200) % 10 == 5, np.nan, VALUES)})
    frame.to_csv("s.csv", index=False)
    source = "s.csv" if is_file else frame
    data = Series(source, "y", 2, 24, scaling="none")
    filled = frame.y.ffill().to_numpy()
    expected = [[filled[t - 25], filled[t - 24], filled[t]] for t in range(160, 200) if t % 10 != 5]
    assert get_windows(data)[2].tolist() == expected
    assert encode_source(data, source)[-4].flatten().tolist() == [194.5, 196.5]


@pytest.mark.slow
@pytest.mark.parametrize("time_format", ["%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_times_written_as_integers_have_no_gap_at_midnight(time_format):
    times = pd.date_range("2020", periods=200, freq="h").strftime(time_format).astype(int)
    data = Series(pd.DataFrame({"time": times, "value": VALUES}), "value", window=12)
    assert sum(map(len, data.samples.values())) == 200 - 12


def test_decreasing_integers_are_an_error_unless_time_names_them():
    frame = pd.DataFrame({"recorded": 1_600_000_000 + 60 * np.arange(200), "value": VALUES})[::-1]
    with pytest.raises(InputError, match="recorded"):
        Series(frame, "value").setup("fit")
    test = Series(frame, "value", time="recorded").samples["test"]
    assert test.y.max() == VALUES.max()
