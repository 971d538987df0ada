"""`--output` replaces only the files that an earlier command wrote and nobody has modified."""

from pathlib import Path

import pandas as pd
import pytest

from lightning_bio.analysis.page import (
    PageSection,
    check_report_directory,
    render_page,
    write_report_files,
)
from lightning_bio.errors import InputError
from lightning_bio.outputs import MANIFEST_NAME, OutputDirectory
from tests.support import create_fruit_table

COMPARE = "compare --data Table --data.path=table.csv --data.target=kind --compare.repeats=1 --compare.trials=1 --compare.models=[MLP,sklearn.naive_bayes.GaussianNB] --trainer.max_epochs=1 --workers=1"


@pytest.fixture
def report_directory():
    """An output directory in which a report has written a.csv."""
    directory = OutputDirectory(Path("out"), "report")
    directory.write_files({"a.csv": b"1"})
    return directory


def test_unmodified_file_is_replaced(report_directory):
    report_directory.write_files({"a.csv": b"2"})
    assert Path("out/a.csv").read_bytes() == b"2"


def test_file_of_another_kind_of_output_is_not_replaced(report_directory):
    with pytest.raises(InputError, match=r"a\.csv.*predictions"):
        OutputDirectory(report_directory.path, "predictions").write_files({"a.csv": b"3"})


def test_modified_file_prevents_all_writes(report_directory):
    Path("out/a.csv").write_bytes(b"edited")
    with pytest.raises(InputError, match=r"a\.csv.*modified"):
        report_directory.write_files({"b.csv": b"3", "a.csv": b"3"})
    assert Path("out/a.csv").read_bytes() == b"edited"
    assert not Path("out/b.csv").exists()


def test_manifest_survives_a_move_and_a_truncated_line():
    OutputDirectory(Path("out"), "report").write_files({"a.csv": b"1"})
    Path("out").rename("moved")
    with Path("moved", MANIFEST_NAME).open("a") as manifest:
        manifest.write('\n{"format": 1, "ki')
    for contents in (b"2", b"3"):
        OutputDirectory(Path("moved"), "report").write_files({"a.csv": contents})


def test_directory_is_replaced_until_a_file_is_added():
    def write_model(contents):
        Path(f"{contents}/model").mkdir(parents=True)
        Path(f"{contents}/model/weights").write_text(contents)
        OutputDirectory(Path("out"), "export").move_entries(Path(contents))

    write_model("first")
    Path("out/model/__pycache__").mkdir()
    write_model("second")
    Path("out/model/notes.txt").touch()
    with pytest.raises(InputError, match="out/model"):
        write_model("third")
    assert Path("out/model/weights").read_text() == "second"


def test_report_deletes_only_unmodified_files_of_an_earlier_report():
    write_report_files({"index.html": b"1", "scores.csv": b"1", "curves.png": b"1"}, Path())
    Path("scores.csv").write_text("edited")
    OutputDirectory(Path(), "predictions").write_files({"labels.csv": b"1"})
    write_report_files({"index.html": b"2"}, Path())
    names = {path.name for path in Path().iterdir()}
    assert names == {MANIFEST_NAME, "index.html", "scores.csv", "labels.csv"}


@pytest.mark.parametrize("output", [".", "table.csv/report"])
def test_compare_rejects_an_output_that_collides_with_a_file_before_training(cli, output):
    create_fruit_table().to_csv("table.csv", index=False)
    message = cli.expect_error(COMPARE, f"--output={output}")
    assert "table.csv" in message
    assert "--output" in message


@pytest.fixture(scope="module")
def comparison_directory(shared_cli):
    """A directory with a user's file, to which a comparison has been written twice."""
    create_fruit_table().to_csv(shared_cli.directory / "table.csv", index=False)
    directory = shared_cli.directory / "out"
    directory.mkdir()
    (directory / "patients.csv").write_text("unrelated")
    for _ in range(2):
        shared_cli.run(COMPARE, "--output=out")
    return directory


def test_repeated_comparison_keeps_unrelated_files(comparison_directory):
    assert (comparison_directory / "patients.csv").read_text() == "unrelated"


def test_every_file_of_a_report_is_checked_before_training(comparison_directory):
    names = {path.name for path in comparison_directory.iterdir()}
    for name in names - {MANIFEST_NAME, "patients.csv"}:
        directory = Path(f"other-{name}")
        directory.mkdir()
        (directory / name).touch()
        with pytest.raises(InputError, match=name):
            check_report_directory(directory)


@pytest.fixture(scope="module")
def checkpoint_path(shared_cli):
    (run,) = shared_cli.run("fit --model MLP --data XOR --trainer.max_epochs=1")
    return shared_cli.get_artifact_path(run)


def test_predict_does_not_replace_a_users_table_with_a_similar_header(cli, checkpoint_path):
    command = f"predict --ckpt_path {checkpoint_path} --output"
    Path("labels.csv").write_text("sample,label,site\n")
    assert "labels.csv" in cli.expect_error(command, "labels.csv")
    assert Path("labels.csv").read_text() == "sample,label,site\n"


def test_export_is_replaced_until_it_is_modified(cli, checkpoint_path):
    command = f"export --format=mlflow --ckpt_path {checkpoint_path}"
    for _ in range(2):
        cli.run(command)
    Path("export/mlflow_model/requirements.txt").write_text("edited")
    assert "mlflow_model" in cli.expect_error(command)


def test_latex_row_may_begin_with_a_bracket_or_an_asterisk():
    table = pd.DataFrame({"[model]": ["[12] baseline", "*ours", "plain"], "n": [1, 2, 3]})
    source = render_page("", [], [PageSection("table", "", "", table)]).files["table.tex"].decode()
    rows = [line.partition(" &")[0] for line in source.splitlines() if " &" in line]
    assert rows == ["{}[model]", "{}[12] baseline", "{}*ours", "plain"]
