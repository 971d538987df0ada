"""Equal values give equal predictions in every input format, or an error that names the column."""

import json
import os
import shlex
import signal
import socket
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image

from lightning_bio.data import Arrays, ImageFolder, Table
from lightning_bio.errors import InputError
from tests.data.table_support import encode_source, write_csv
from tests.inference.prediction_support import (
    assert_same_predictions,
    export_model,
    fit_model,
    fit_table_model,
    get_probabilities,
)
from tests.processes import find_free_port, run_server
from tests.support import write_images

ROWS = np.arange(60)
FRAME = pd.DataFrame(
    {
        "size": np.random.default_rng(0).normal(size=60).round(2),
        "flag": ROWS % 2 == 0,
        "dose": np.array(["0.50", "1.50", "007"])[ROWS % 3],
        "day": pd.to_datetime("2024-03-01") + pd.to_timedelta(ROWS % 4, "D"),
        "veneer": np.array(["None", "Stone", "AA", "aa", None])[ROWS % 5],
        "visits": pd.array(np.where(ROWS % 7, ROWS % 6, None), "Int64"),
        "time": 1_700_000_000 + ROWS % 9,
        "y": ROWS // 30 * 4 - 1,
    }
)
FEATURES = FRAME.drop(columns="y")
PIXELS = np.random.default_rng(0).integers(256, size=(30, 2, 5, 3), dtype=np.uint8)
PIXEL_LABELS = ROWS[:30] % 2


def restore_data(create_data):
    """Return a DataModule from `create_data` that has loaded a trained one's checkpoint state."""
    trained = create_data()
    trained.setup("fit")
    restored = create_data()
    restored.load_state_dict(trained.state_dict())
    return restored


def encode_new_samples(data, source, input_shape=()):
    """Encode `source` with a restored `data`, which does not read its training set."""
    inputs, names = data.read_inputs(source, input_shape)
    return data.encode(inputs).index_select(0, torch.arange(len(names)))


@pytest.mark.slow
class TestMixedTable:
    @pytest.fixture
    def data(self):
        return restore_data(lambda: Table(write_csv(FRAME), "y", categorical="dose", keep="day"))

    @pytest.fixture
    def expected(self, data):
        return encode_new_samples(data, data.path)

    def test_file_format_and_dtypes_do_not_affect_the_encoding(self, data, expected):
        FRAME.to_parquet("new.parquet")
        FRAME.to_excel("new.xlsx", index=False)
        recast = FRAME.astype({"flag": int, "dose": np.float32, "veneer": "category"})
        sources = {
            "frame": FRAME,
            "parquet": "new.parquet",
            "excel": "new.xlsx",
            "inferred dtypes": pd.read_csv(data.path),
            "strings": pd.read_csv(data.path, dtype=str),
            "pyarrow dtypes": pd.read_csv(data.path, dtype_backend="pyarrow"),
            "other dtypes and upper case names": recast.rename(columns=str.upper),
            "array": FRAME.to_numpy(),
            "lists without the target": FEATURES.to_numpy().tolist(),
        }
        for name, source in sources.items():
            assert torch.equal(encode_new_samples(data, source), expected), name

    @pytest.mark.parametrize("has_header", [True, False])
    def test_header_target_and_row_count_do_not_affect_the_encoding(
        self, data, expected, has_header
    ):
        for frame in (FRAME, FEATURES, FRAME.astype({"flag": int}), FEATURES.head(1)):
            path = write_csv(frame, "new.csv", header=has_header)
            assert torch.equal(encode_new_samples(data, path), expected[: len(frame)])

    def test_invalid_value_is_an_error_that_names_its_column(self, data):
        for column, value in {"veneer": "Aa", "flag": 2, "dose": 0.51, "size": "tall"}.items():
            with pytest.raises(InputError, match=f"column '{column}'.* '{value}'"):
                encode_new_samples(data, FRAME.assign(**{column: value}))


@pytest.mark.slow
class TestHeaderlessFileWithMissingValues:
    VALUES = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)).round(2), columns=[*"abcd"])

    @pytest.fixture
    def data(self):
        return restore_data(lambda: Table(write_csv(self.VALUES.assign(y=ROWS % 2)), "y"))

    def test_missing_values_shift_no_column_and_drop_no_row(self, data):
        sparse_first_rows = self.VALUES.copy()
        sparse_first_rows.iloc[:2, :3] = np.nan
        for frame in (
            self.VALUES.assign(a=np.nan, y=1),
            self.VALUES.assign(d=np.nan),
            self.VALUES.assign(y=np.nan),
            sparse_first_rows,
        ):
            path = write_csv(frame, "new.csv", header=False)
            assert torch.equal(encode_new_samples(data, path), encode_new_samples(data, frame))

    def test_surplus_empty_first_column_is_skipped(self, data):
        indented = self.VALUES.assign(empty=np.nan)[["empty", *"abcd"]]
        path = write_csv(indented, "new.csv", header=False)
        assert torch.equal(encode_new_samples(data, path), encode_new_samples(data, self.VALUES))


@pytest.fixture(scope="module")
def binary_model(shared_cli):
    """A model of one feature and two classes, whose `data` tests may replace."""
    return fit_table_model(shared_cli, FRAME[["size", "y"]])


@pytest.mark.parametrize(
    ("data_class", "labels"),
    [
        *(
            (Table, labels)
            for labels in ([-1, 10], [False, True], [0.5, 2.5], ["007", "7"], ["a", "b"])
        ),
        *((Arrays, labels) for labels in ([-1, 10], [False, True], ["007", "7"], ["a", "b"])),
    ],
)
def test_predicted_labels_have_the_type_of_the_trained_ones(
    binary_model, monkeypatch, data_class, labels
):
    x = FRAME[["size"]]
    y = np.array(labels)[ROWS % 2]
    if data_class is Table:
        data = restore_data(lambda: Table(write_csv(x.assign(y=y)), "y"))
    else:
        np.savez("set.npz", x=x, y=y)
        data = restore_data(lambda: Arrays("set.npz"))
    monkeypatch.setattr(binary_model, "data", data)

    assert binary_model.classes == labels
    assert type(binary_model.predict(x).label.tolist()[0]) is type(labels[0])


class TestPixelArrays:
    SHAPE = (3, 2, 5)
    CHANNELS_FIRST = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)

    def restore_arrays(self, x):
        np.savez("set.npz", x=x, y=PIXEL_LABELS)
        return restore_data(lambda: Arrays("set.npz"))

    @pytest.mark.slow
    def test_model_of_bytes_accepts_any_dtype_and_layout(self):
        data = self.restore_arrays(PIXELS)
        expected = self.CHANNELS_FIRST / 255
        flat = pd.DataFrame(PIXELS.reshape(30, -1))
        arrays = PIXELS, PIXELS.astype(int), PIXELS.astype(float), expected
        for source in (*arrays, flat, write_csv(flat), "set.npz"):
            assert torch.equal(encode_new_samples(data, source, self.SHAPE), expected)

    def test_model_of_bytes_rejects_fractional_pixels_above_1(self):
        with pytest.raises(InputError, match="0 to 255"):
            encode_new_samples(self.restore_arrays(PIXELS), PIXELS + 0.5, self.SHAPE)

    def test_model_of_integers_does_not_scale_bytes_or_image_files(self):
        data = self.restore_arrays(PIXELS.astype(int))
        Image.fromarray(PIXELS[0]).save("first.png")
        expected = self.CHANNELS_FIRST[:1].float()
        for source in (PIXELS[:1], "first.png"):
            assert torch.equal(encode_new_samples(data, source, self.SHAPE), expected)


def test_digits_model_scales_raw_levels_and_predicts_integers(cli):
    model = fit_model(cli, "Digits")
    levels = np.arange(128).reshape(2, 64) % 17

    assert model.encode(levels).flatten(1).tolist() == (levels / 16).tolist()
    assert model.predict(levels).label.dtype == np.int64


def fit_float_image_model(cli, low, high):
    """Write TIFF files to `images`, fit a model with `cli`, and return it and the pixels.

    The pixel values are uniform between `low` and `high`.
    """
    pixels = np.random.default_rng(0).uniform(low, high, (20, 1, 4, 4)).astype(np.float32)
    for index, image in enumerate(pixels):
        class_directory = Path("images", str(index // 10))
        class_directory.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(class_directory / f"{index % 10}.tif", image[0])
    return fit_model(cli, "ImageFolder --data.path=images --data.size=4 --data.grey=true"), pixels


def run_onnx(export_directory, inputs):
    session = onnxruntime.InferenceSession(export_directory / "model.onnx")
    return session.run(["probabilities"], {"inputs": inputs.numpy()})[0]


@pytest.mark.parametrize(("low", "high"), [(0, 300), (-80, 40), (0, 0.01), (0, 3)])
def test_float_images_are_scaled_exactly_once(cli, low, high):
    from mlflow import pyfunc

    model, pixels = fit_float_image_model(cli, low, high)
    expected = model.predict("images")
    expected_probabilities = pytest.approx(get_probabilities(expected), abs=1e-5)
    inputs = model.encode("images")

    assert inputs.numpy() == pytest.approx(pixels, abs=(high - low) * 1e-6)
    for source in (inputs, pixels):
        assert_same_predictions(model.predict(source), expected)
    with torch.no_grad():
        assert model(inputs).softmax(1).numpy() == expected_probabilities
    if low:  # exporting is slow, and this range has both an offset and a scale
        export_directory = export_model(cli, model, "both")
        mlflow_model = pyfunc.load_model(export_directory / "mlflow_model")
        assert_same_predictions(mlflow_model.predict(inputs.numpy()), expected)
        assert run_onnx(export_directory, inputs) == expected_probabilities


def downgrade_to_format_1(data):
    """Set up `data`, and load the state that the first release would have stored for it."""
    data.setup("fit")
    state = {key: data.state_dict()[key] for key in ("class_names", "scaler")}
    encoding = None
    if isinstance(data, Table):
        encoding = data.encoding
        encoding["columns"] = [
            {key: column[key] for key in ("name", "mean", "categories") if key in column}
            for column in encoding["columns"]
        ]
    data.load_state_dict({**state, "encoding": encoding})
    return data


class TestFormat1:
    @pytest.mark.slow
    def test_table_joins_digits_ignores_case_and_allows_unknown_categories(self):
        frame = pd.DataFrame({"n": [1, 2], "c": ["AA", "b"], "y": [0, 1]}).loc[ROWS % 2]
        data = downgrade_to_format_1(Table(write_csv(frame), "y"))
        new_samples = pd.DataFrame({"n": ["5'11", "1"], "c": ["aa", "unseen"]})

        assert encode_source(data, new_samples).tolist() == [[511, 1, 0], [1, 0, 0]]
        assert data.class_names == ["0", "1"]
        assert data.label_type == "str"

    def test_arrays_scale_new_inputs_by_their_dtype(self):
        np.savez("set.npz", x=PIXELS[:, 0, 0], y=PIXEL_LABELS)
        data = downgrade_to_format_1(Arrays("set.npz"))

        assert encode_new_samples(data, np.full((1, 3), 255, np.uint8), (3,))[0, 0] == 1
        assert encode_new_samples(data, np.full((1, 3), 255, int), (3,))[0, 0] == 255

    def test_images_ignore_transparency(self):
        write_images(Path("images"))
        data = downgrade_to_format_1(ImageFolder("images", size=2))
        Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save("transparent.png")
        inputs = encode_new_samples(data, "transparent.png", (3, 2, 2))
        assert inputs[0, :, 0, 0].tolist() == [1, 0, 0]


@contextmanager
def serve_model(export_directory, forked_python):
    """Run `mlflow models serve` on the export in `export_directory`, and yield the server's URL.

    `forked_python` is the command prefix that starts a Python process.
    """
    # MLflow runs `uvicorn` from the PATH. This script makes that a forked process too.
    script = export_directory / "uvicorn"
    pid_path = export_directory / "uvicorn.pid"
    script.write_text(
        f"#!/bin/sh\necho $$ > {shlex.quote(str(pid_path))}\n"
        f'exec {shlex.join(forked_python)} -m uvicorn "$@"\n'
    )
    script.chmod(0o755)
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = f"-m mlflow models serve --env-manager local -h 127.0.0.1 -p {port} -m".split()
    command = [*forked_python, *arguments, export_directory / "mlflow_model"]
    environment = {**os.environ, "PATH": f"{export_directory}{os.pathsep}{os.environ['PATH']}"}
    with run_server(command, f"{url}/ping", env=environment):
        try:
            yield url
        finally:
            with suppress(ProcessLookupError):  # it is outside the group that `run_server` kills
                os.kill(int(pid_path.read_text()), signal.SIGKILL)


@contextmanager
def serve_model_in_thread(export_directory):
    """Serve the export in `export_directory` in this process, which is faster than `serve_model`."""
    import uvicorn
    from mlflow import pyfunc
    from mlflow.pyfunc import scoring_server

    app = scoring_server.init(pyfunc.load_model(export_directory / "mlflow_model"))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    # The socket queues requests until the server has started.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def request_predictions(url, body):
    """Send `body`, a CSV string or else an object for JSON, to the server at `url`."""
    content_type = "text/csv"
    if not isinstance(body, str):
        content_type = "application/json"
        body = json.dumps(body)
    headers = {"Content-Type": content_type}
    request = urllib.request.Request(f"{url}/invocations", body.encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return pd.DataFrame(json.load(response)["predictions"])


def request_error(url, body):
    """Send a `body` that the server must reject, and return the text of its response."""
    with pytest.raises(urllib.error.HTTPError) as error:
        request_predictions(url, body)
    with error.value as response:
        return response.read().decode()


class TestExportedTable:
    # pandas would parse both codes as the number 1.1.
    TABLE = FRAME.assign(code=np.array(["1.1", "1.10"])[ROWS // 7 % 2])

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, shared_cli):
        arguments = "--data.target=y --data.categorical=[dose,code] --data.keep=day"
        return fit_table_model(shared_cli, cls.TABLE, arguments)

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, model):
        return model.predict(model.data.path)

    @pytest.fixture(scope="class")
    @classmethod
    def export_directory(cls, shared_cli, model):
        return export_model(shared_cli, model, "both")

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, export_directory, forked_python):
        with serve_model(export_directory, forked_python) as url:
            yield url

    def test_onnx_model_gives_the_same_probabilities(self, export_directory, model, expected):
        actual = run_onnx(export_directory, model.encode(self.TABLE))
        assert actual == pytest.approx(get_probabilities(expected), abs=1e-5)

    def test_mlflow_model_gives_the_same_predictions(self, export_directory, expected):
        from mlflow import pyfunc

        mlflow_model = pyfunc.load_model(export_directory / "mlflow_model")
        assert_same_predictions(mlflow_model.predict(self.TABLE), expected)

    def test_codes_that_were_parsed_as_equal_numbers_are_an_error(self, model):
        with pytest.raises(InputError, match="column 'code'"):
            model.predict(pd.read_csv(write_csv(self.TABLE)))

    def test_server_accepts_csv(self, url, expected):
        assert_same_predictions(request_predictions(url, self.TABLE.to_csv(index=False)), expected)

    @pytest.mark.parametrize("orient", ["split", "records"])
    def test_server_accepts_json(self, url, expected, orient):
        cells = json.loads(self.TABLE.to_json(orient=orient, date_format="iso"))
        assert_same_predictions(request_predictions(url, {f"dataframe_{orient}": cells}), expected)

    def test_server_names_an_unknown_category(self, url):
        message = request_error(url, self.TABLE.assign(veneer="Brick").to_csv())
        assert "column 'veneer' has 'Brick'" in message


class TestServedHeaderlessTable:
    TABLE = FRAME[["y", "size", "dose", "time"]]
    INPUTS = TABLE.drop(columns="y")

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, shared_cli):
        arguments = "--data.target=0 --data.categorical=2"
        return fit_table_model(shared_cli, cls.TABLE, arguments, header=False)

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, shared_cli, model):
        with serve_model_in_thread(export_model(shared_cli, model)) as url:
            yield url

    def test_server_matches_columns_by_position(self, url, model):
        named_by_position = self.INPUTS.set_axis(list("123"), axis=1).iloc[:, ::-1]
        for body in [
            {"inputs": self.INPUTS.to_numpy().tolist()},
            {"dataframe_split": {"data": self.TABLE.to_numpy().tolist()}},
            {"dataframe_records": named_by_position.to_dict("records")},
            self.INPUTS.to_csv(index=False),
        ]:
            assert_same_predictions(request_predictions(url, body), model.predict(model.data.path))

    def test_server_rejects_csv_without_a_header(self, url):
        assert "as a header" in request_error(url, self.INPUTS.to_csv(index=False, header=False))


def test_server_of_arrays_accepts_raw_encoded_and_flattened_pixels(cli):
    np.savez("set.npz", x=PIXELS, y=PIXEL_LABELS)
    model = fit_model(cli, "Arrays --data.path=set.npz")
    with serve_model_in_thread(export_model(cli, model)) as url:
        for body in [
            {"inputs": PIXELS.tolist()},
            {"instances": model.encode(PIXELS).tolist()},
            pd.DataFrame(PIXELS.reshape(30, -1)).to_csv(index=False),
        ]:
            assert_same_predictions(request_predictions(url, body), model.predict(PIXELS))
