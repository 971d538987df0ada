"""Scikit-learn estimators in a comparison: their inputs, class weights, seeds and tuning."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from lightning_bio.config.builders import build_data
from lightning_bio.data import Series, Table
from lightning_bio.errors import InputError
from lightning_bio.jobs.compare import estimators
from lightning_bio.jobs.compare.plan import SplitIndex
from tests.compare.support import build_plan

pytestmark = pytest.mark.slow


@pytest.fixture
def frame():
    """A table with a positive number, a category, and the labels 1 and 2."""
    rng = np.random.default_rng(0)
    dose = rng.lognormal(size=300)
    site = rng.choice(["north", "south"], 300)
    risk = np.log(dose) + (site == "north") + rng.normal(size=300)
    return pd.DataFrame({"dose": dose, "site": site, "label": np.where(risk > 1.2, 1, 2)})


def plan_estimator(data, estimator, **options):
    """Plan a comparison of `estimator`, which is the second candidate, with a dummy."""
    baseline = "DummyRegressor" if isinstance(data, Series) else "DummyClassifier"
    return build_plan(data, [f"sklearn.dummy.{baseline}", estimator], **options)


def tune_first_fold(plan):
    return estimators.tune_estimator(
        plan.candidates[1], plan.resolve_split(SplitIndex(0, 0)), plan.metric
    )


def split_first_fold(plan, frame):
    """Return the training and the test rows of `frame` in the first split of `plan`."""
    samples = build_data(plan.resolve_split(SplitIndex(0, 0))).samples
    return [frame.iloc[samples[stage].rows] for stage in ("train", "test")]


def build_column_pipeline(classifier):
    """Return a pipeline that needs the original columns, by name, and ends in `classifier`."""
    logarithm = make_pipeline(SimpleImputer(), FunctionTransformer(np.log))
    columns = make_column_transformer((logarithm, ["dose"]), (OneHotEncoder(), ["site"]))
    return make_pipeline(columns, classifier)


@pytest.mark.parametrize(
    "classifier",
    [
        LogisticRegression(class_weight={1: 20}),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.9),
        SVC(C=np.inf, max_iter=50),
    ],
)
@pytest.mark.filterwarnings("ignore:Solver terminated early")
def test_pipeline_gets_original_columns_and_labels(frame, classifier):
    frame.loc[::17, "dose"] = np.nan
    pipeline = build_column_pipeline(classifier)
    plan = plan_estimator(Table(frame, "label"), pipeline)
    train, test = split_first_fold(plan, frame)
    predictions = pipeline.fit(train.drop(columns="label"), train.label).predict(test)
    expected = accuracy_score(test.label, predictions)
    assert tune_first_fold(plan).metrics["test/accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        HistGradientBoostingClassifier(max_iter=20, categorical_features=["site"]),
        HistGradientBoostingClassifier(max_iter=20),
    ],
)
def test_estimator_gets_input_format_that_it_accepts(frame, model):
    frame.loc[250, "dose"] = np.nan
    assert tune_first_fold(plan_estimator(Table(frame, "label"), model)).metrics["test/auc"] > 0.7


def test_estimator_for_positive_values_gets_unscaled_inputs(frame):
    frame = frame.assign(site=(frame.site == "north") + 1)
    plan = plan_estimator(Table(frame, "label"), MultinomialNB())
    train, test = ((rows[["dose", "site"]], rows.label) for rows in split_first_fold(plan, frame))
    expected = MultinomialNB().fit(*train).score(*test)
    assert tune_first_fold(plan).metrics["test/accuracy"] == pytest.approx(expected)


def test_unfittable_estimator_is_rejected_in_planning(frame):
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["age"])), SVC())
    with pytest.raises(InputError, match="Pipeline"):
        plan_estimator(Table(frame, "label"), pipeline)


def test_frozen_estimator_is_rejected(frame):
    frozen = FrozenEstimator(LogisticRegression().fit(frame[["dose"]], frame.label))
    with pytest.raises(InputError, match="FrozenEstimator"):
        plan_estimator(Table(frame, "label"), frozen)


@pytest.mark.parametrize("weight", [3, 1e9])
def test_class_weights_scale_probabilities(frame, weight):
    search = GridSearchCV(build_column_pipeline(LogisticRegression()), {}, cv=2)
    plan = plan_estimator(Table(frame, "label", class_weights={1: weight}), search)
    train, test = split_first_fold(plan, frame)
    probabilities = search.fit(train.drop(columns="label"), train.label).predict_proba(test)
    predictions = search.classes_[(probabilities * [weight, 1]).argmax(1)]
    expected = balanced_accuracy_score(test.label, predictions)
    assert tune_first_fold(plan).metrics["test/balanced_accuracy"] == pytest.approx(expected)


def test_classifier_without_probabilities_gets_class_weight(frame):
    plan = plan_estimator(Table(frame, "label", class_weights={1: 3}), build_column_pipeline(SVC()))
    train, test = split_first_fold(plan, frame)
    reference = build_column_pipeline(SVC(class_weight={1: 3}))
    predictions = reference.fit(train.drop(columns="label"), train.label).predict(test)
    expected = balanced_accuracy_score(test.label, predictions)
    assert tune_first_fold(plan).metrics["test/balanced_accuracy"] == pytest.approx(expected)


def test_nested_steps_are_seeded(frame):
    plan = plan_estimator(Table(frame, "label"), build_column_pipeline(RandomForestClassifier(3)))
    assert tune_first_fold(plan) == tune_first_fold(plan)


def test_estimator_tunes_data_options():
    values = np.random.default_rng(0).normal(size=600)
    for index in range(14, len(values)):
        values[index] = 0.9 * values[index - 14] + 0.436 * values[index]
    series = Series(pd.DataFrame({"value": values}), "value")
    plan = plan_estimator(series, Ridge(), space={"data.window": [4, 14]}, trials=2)
    assert plan.candidates[1].trials[tune_first_fold(plan).selected_index]["data.window"] == 14


def test_fit_duration_is_extrapolated_from_subsets(frame, monkeypatch):
    def measure_quadratic_seconds(candidate, data, input_format, row_count):
        return (row_count / 1000) ** 2

    large_frame = pd.concat([frame] * 50).assign(dose=np.linspace(0, 50, 15_000) % 1)
    plan = plan_estimator(Table(large_frame, "label"), SVC())
    data = build_data(plan.config)
    monkeypatch.setattr(estimators, "_fit_on_subset", measure_quadratic_seconds)
    expected = (len(data.samples["train"]) / 1000) ** 2
    assert estimators.estimate_fit_seconds(plan.candidates[1], data) == pytest.approx(expected)


def test_class_weights_apply_to_estimators_with_and_without_that_option():
    is_rare = np.arange(600) < 30
    feature = np.random.default_rng(0).normal(size=600) + 1.5 * is_rare
    data = Table(pd.DataFrame({"a": feature, "y": is_rare}), "y", class_weights="balanced")
    plan = build_plan(data, [LogisticRegression(), LinearDiscriminantAnalysis()], trials=3)

    def compute_mean_score(candidate):
        configs = map(plan.resolve_split, plan.splits)
        results = [estimators.tune_estimator(candidate, config, plan.metric) for config in configs]
        return np.mean([result.metrics["test/balanced_accuracy"] for result in results])

    with_option, without_option = map(compute_mean_score, plan.candidates)
    assert without_option == pytest.approx(with_option, abs=0.03)
