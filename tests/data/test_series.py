"""The order, windows and splits of a single time series, and the Mackey-Glass series."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from lightning_bio.data import MackeyGlass, Series, forecasting
from lightning_bio.errors import InputError
from tests.data.table_support import get_stage_tensors, write_csv

DAYS = pd.date_range("2020-01-01", periods=200)
ROW_ORDERS = {
    "ascending": np.arange(200),
    "descending": np.arange(200)[::-1],
    "shuffled": np.random.default_rng(0).permutation(200),
}


def write_ramp(dates=DAYS, order="ascending"):
    """Write a series whose target `y` is its time step plus 0.5, and return its path.

    `dates` is the time column, and `order` is a key of `ROW_ORDERS`.
    """
    return write_csv(
        pd.DataFrame({"day": dates, "y": np.arange(200) + 0.5}).iloc[ROW_ORDERS[order]]
    )


def get_unscaled_windows(data, stage):
    """Return the windows of the only feature of `data`, and their targets."""
    x, y = get_stage_tensors(data)[stage]
    return (x * data.scaler.deviation + data.scaler.mean)[..., 0], y


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([None, 0, 1, 2]))
def test_windows_precede_their_targets_and_each_split_precedes_the_next(window, horizon, fold):
    options = {} if fold is None else {"folds": 3, "fold": fold}
    data = Series(write_ramp(), "y", window, horizon, **options)
    expected_lags = list(range(window + horizon - 1, horizon - 1, -1))
    previous_last_target = -np.inf
    for stage in ("train", "val", "test"):
        x, y = get_unscaled_windows(data, stage)
        last_values = data.predict_last_value(data.samples[stage])

        assert (y - x).round().unique(dim=0).tolist() == [expected_lags]
        assert (y - last_values).round().unique().tolist() == [horizon]
        assert previous_last_target <= x[:, -1].min() + 0.01
        previous_last_target = y.max()


def test_scored_targets_do_not_depend_on_the_window():
    short = get_stage_tensors(Series(write_ramp(), "y", window=2))
    long = get_stage_tensors(Series(write_ramp(), "y", window=60))
    for stage in ("val", "test"):
        assert torch.equal(short[stage][1], long[stage][1])


@pytest.mark.slow
@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%b %d, %Y"])
@pytest.mark.parametrize("order", ROW_ORDERS)
def test_rows_are_sorted_by_date(date_format, order):
    test = Series(write_ramp(DAYS.strftime(date_format), order), "y", 3).samples["test"]
    assert test.y.flatten().tolist() == [step + 0.5 for step in range(160, 200)]


def test_duplicate_time_is_an_error_that_names_the_rows():
    with pytest.raises(InputError, match=r"rows 2 and 3 .*'day'"):
        Series(write_ramp(DAYS[:100].repeat(2)), "y").setup("fit")


def test_ambiguous_order_of_day_and_month_is_an_error():
    dates = [
        f"{day}/{month}/{year}"
        for year in (2020, 2021)
        for day in range(1, 11)
        for month in range(1, 11)
    ]
    with pytest.raises(InputError, match=r"'day'.*ambiguous"):
        Series(write_ramp(dates, "shuffled"), "y").setup("fit")


@pytest.mark.slow
@pytest.mark.parametrize("date_format", ["%b-%y", "%d.%m.%y", "%y/%m/%d", "%m/%d/%y"])
@pytest.mark.parametrize("start_year", ["1960", "1995"])
class TestTwoDigitYears:
    @pytest.fixture
    def dates(self, date_format, start_year):
        return pd.date_range(start_year, periods=200, freq="MS").strftime(date_format)

    def test_descending_rows_are_reversed(self, dates):
        assert Series(write_ramp(dates, "descending"), "y", 3).samples["test"].y[-1] == 199.5

    def test_shuffled_rows_are_an_error(self, dates):
        with pytest.raises(InputError, match=r"'day'.*--data\.time"):
            Series(write_ramp(dates, "shuffled"), "y").setup("fit")


def test_missing_value_is_filled_forward_and_is_never_a_target():
    values = np.arange(200) + 0.5
    values[20] = np.nan
    path = write_csv(pd.DataFrame({"day": DAYS, "y": values}))
    train = Series(path, "y", 2, scaling="none").samples["train"]

    assert train.x[18].flatten().tolist() == [19.5, 19.5]
    assert train.y[17:19].flatten().tolist() == [19.5, 21.5]


def test_mackey_glass_matches_scipys_solution(monkeypatch):
    monkeypatch.setattr(forecasting, "_TRANSIENT_LENGTH", 0)
    tau = 17
    # The method of steps: each interval of length tau is solved from the one before.
    solutions = [lambda t: np.array([1.2])]
    for start in range(0, 5 * tau, tau):

        def compute_slope(t, x, history=solutions[-1]):
            return 0.2 * history(t - tau) / (1 + history(t - tau) ** 10) - 0.1 * x

        initial_value = solutions[-1](start)
        result = solve_ivp(
            compute_slope, (start, start + tau), initial_value, dense_output=True, rtol=1e-9
        )
        solutions.append(result.sol)
    expected = [solutions[1 + t // tau](t)[0] for t in range(5 * tau)]

    actual = forecasting.integrate_mackey_glass.__wrapped__(5 * tau, tau)  # bypasses the cache
    assert actual.tolist() == pytest.approx(expected, abs=1e-3)


def test_each_horizon_is_an_output():
    data = MackeyGlass(4, [1, 3], length=100, scaling="none")
    train = data.samples["train"]

    assert data.class_names == ["x+1", "x+3"]
    assert data.input_shape == (4, 1)
    assert torch.equal(train.y[0], train.x[3, [1, 3], 0])
