"""How cells are parsed, and which columns are features."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_bio.data import Arrays, Table
from lightning_bio.data.numbering import are_serial_numbers
from lightning_bio.data.tables.cells import parse_number
from lightning_bio.errors import InputError
from tests.data.table_support import (
    assert_same_table,
    encode_source,
    get_features,
    load_unsplit_table,
    write_csv,
)

RNG = np.random.default_rng(0)
ROWS = np.arange(300)
ROW_IDENTIFIERS = {
    "offset": ROWS + 90210,
    "descending": -ROWS,
    "shuffled": RNG.permutation(ROWS),
    "sparse": RNG.choice(1500, 300, replace=False),
    "ascending and sparse": RNG.integers(1, 80, 300).cumsum(),
    "step of 10": RNG.permutation(ROWS) * 10 + 3,
    "two ranges": RNG.permutation(ROWS + ROWS // 150 * 10**6),
    "duplicates and missing values": np.where(ROWS % 50 == 7, np.nan, ROWS - (ROWS % 40 == 1)),
    "unequal runs": np.r_[:200, :60, :40],
    "equal runs": ROWS % 100,
    "oversampled": np.r_[:200, RNG.integers(100, 200, 100)],
    "text": [f"P-{index:04}" for index in RNG.permutation(ROWS)],
    "zero-padded": [f"{index:06}" for index in ROWS],
    "dates": pd.date_range("2024-01-01", periods=300),
}
MEASUREMENTS = RNG.normal(size=300)
TIMESTAMPS = 1_700_000_000 + ROWS % 60


def load_columns(columns, **options):
    """Load a CSV file that has `columns` and a target of alternating classes."""
    frame = pd.DataFrame(columns)
    return load_unsplit_table(write_csv(frame.assign(y=frame.index % 2)), "y", **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROW_IDENTIFIERS)
def test_row_identifier_is_not_a_feature(kind):
    data = load_columns({"weight": MEASUREMENTS, "other": ROW_IDENTIFIERS[kind]})
    assert data.feature_names == ["weight"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "Unnamed: 0", "...1"])
def test_unnamed_first_column_of_integers_is_an_index(name):
    index = np.random.default_rng(1).integers(50, size=300)
    assert load_columns({name: index, "weight": MEASUREMENTS}).feature_names == ["weight"]


def test_cyclic_counters_are_features():
    cycles = {"hour": ROWS % 24, "day": ROWS % 31 + 1, "year": 1960 + ROWS % 50}
    assert load_columns(cycles).feature_names == list(cycles)


@pytest.mark.slow
def test_integer_measurements_are_not_serial_numbers():
    rng = np.random.default_rng(1)
    for row_count in (12, 40, 300, 3000):
        for spread in 10 ** np.arange(0.5, 8, 0.1):
            assert not are_serial_numbers(rng.normal(0, spread, row_count).round())
            assert not are_serial_numbers(rng.lognormal(np.log(spread), 2, row_count).round())


def test_sorted_integer_measurements_are_features():
    incomes = np.sort(np.random.default_rng(1).choice(200_000, 300, replace=False))
    data = load_columns({"income": incomes, "paid": incomes[::-1]})
    assert data.feature_names == ["income", "paid"]


def test_keep_makes_a_row_counter_a_feature():
    data = load_columns({"weight": MEASUREMENTS, "rank": ROWS}, keep="rank")
    assert data.feature_names == ["weight", "rank"]


def test_table_subtracts_an_offset_from_timestamps():
    data = load_columns({"time": TIMESTAMPS})
    assert data.feature_names == ["time-1700000000"]
    assert get_features(data) == [[row % 60] for row in ROWS]


def test_arrays_drop_a_row_counter_and_subtract_an_offset_from_timestamps():
    x = np.column_stack([ROWS, TIMESTAMPS])
    np.savez("set.npz", x=x, y=ROWS % 2)
    data = Arrays("set.npz", test_size=0, val_size=0)

    assert get_features(data) == [[row % 60] for row in ROWS]
    assert encode_source(data, x[61:62].astype(float)).tolist() == [[1]]


def test_keep_makes_a_row_counter_of_arrays_a_feature():
    np.savez("set.npz", x=np.column_stack([ROWS, TIMESTAMPS]), y=ROWS % 2)
    assert Arrays("set.npz", keep=[0]).input_shape == (2,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "category_count"),
    [
        (["AA", "Aa", "aa"], 3),
        (["AABB", "AaBb", "aabb", "A/a", "a/a"], 5),
        (["Co", "CO", "mM", "MM"], 4),
        (["yes", "Yes", "no", "No", "NO", "New York", "new  york"], 3),
        (["5'11", "6'1", "5'1"], 3),
        (["None", None, "some"], 2),
    ],
)
def test_only_equivalent_spellings_are_merged_into_one_category(cells, category_count):
    assert len(load_columns({"c": cells * 10}).feature_names) == category_count


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("12.5-", -12.5),
        ("$ 1,200.50 -", -1200.5),
        ("1'234'567.5", 1234567.5),
        ("1\N{NO-BREAK SPACE}234 €", 1234),
        ("'-1'", -1),
        ("7.7398D+00", 7.7398),
        ("-.5d-2", -0.005),
        ("P0DT0H1M1.5S", 61.5),
    ],
)
def test_parse_number_accepts_formatted_numbers(cell, expected):
    assert parse_number(cell, ".") == expected


@pytest.mark.parametrize("cell", ["1D2", "5'11", "1 2", "3-5", "-3-"])
def test_parse_number_rejects_codes_and_ranges(cell):
    assert parse_number(cell, ".") is None


@pytest.mark.slow
@given(st.floats(-1e9, 1e9), st.sampled_from(".,"), st.booleans())
def test_parse_number_accepts_either_decimal_mark(value, decimal, has_thousands_separators):
    text = f"{value:,.2f}" if has_thousands_separators else f"{value:.2f}"
    if decimal == ",":
        text = text.translate(str.maketrans(".,", ",."))
    assert parse_number(text, decimal) == pytest.approx(value, abs=0.006)


def create_duration_table():
    """Return 60 rows with distinct durations, and those in seconds."""
    seconds = np.random.default_rng(0).choice(3 * 3600, 60, replace=False)
    times = [f"{count // 3600}:{count // 60 % 60:02}:{count % 60:02}" for count in seconds]
    frame = pd.DataFrame({"age": ROWS[:60] % 7, "time": times, "label": ROWS[:60] % 2})
    frame["time"] = frame["time"].str.removeprefix("0:")
    return frame, seconds.tolist()


def test_distinct_clock_times_are_seconds():
    frame, seconds = create_duration_table()
    data = load_unsplit_table(write_csv(frame))
    assert [row[1] for row in get_features(data)] == seconds
    assert encode_source(data, frame.head(1)).tolist() == [[0, seconds[0]]]


def test_few_distinct_clock_times_are_categories():
    frame = pd.DataFrame({"shift": ["08:00", "16:00", "23:30"] * 20, "label": ROWS[:60] % 2})
    assert len(load_unsplit_table(frame).feature_names) == 3


def test_clock_time_among_numbers_is_rejected():
    frame = pd.DataFrame({"size": [*(ROWS[:59] * 1.37), "12:30"], "label": ROWS[:60] % 2})
    with pytest.raises(InputError, match="12:30"):
        load_unsplit_table(write_csv(frame))


def test_state_that_dropped_clock_times_keeps_its_split(monkeypatch):
    path = write_csv(create_duration_table()[0])  # without the times, many rows are duplicates
    with monkeypatch.context() as patch:
        patch.setattr(Table, "_reads_durations", False)
        trained = Table(path, "label")
        trained.setup("fit")
    restored = Table(path, "label")
    restored.load_state_dict(trained.state_dict())
    restored.setup("fit")
    assert_same_table(restored, trained)
