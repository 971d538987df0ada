import pytest

from lightning_bio import data, models
from scripts.api_reference import PAGE_PATH, collect_defaults, render_page


@pytest.mark.slow
def test_page_is_up_to_date():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert page == render_page(), "run python scripts/api_reference.py"


@pytest.mark.parametrize(
    "public_class",
    [
        models.MLP,
        models.DNM,
        models.SingleBranch,
        models.GliaResNet,
        models.GliaRNN,
        data.Digits,
        data.MNIST,
        data.MackeyGlass,
        data.Spirals,
    ],
)
def test_documented_defaults_equal_the_effective_hyperparameters(public_class):
    defaults = collect_defaults(public_class)
    hparams = public_class().hparams
    assert defaults.keys() & {"lr", "batch_size"}
    for name, default in defaults.items():
        assert hparams[name] == default or hparams[name] == list(default), name
