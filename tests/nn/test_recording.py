import pytest
import torch

from lightning_bio.nn import add_glia
from lightning_bio.nn.recording import ActivityRecorder
from tests.nn.retrofit_models import TransposingNetwork


@pytest.mark.parametrize("learn", [False, True])
def test_recording_preserves_the_output_of_a_model_with_activation_functions(learn):
    model = add_glia(TransposingNetwork(), learn=learn).eval()
    x = torch.randn(2, 3, 5)
    expected = model(x)
    recorder = ActivityRecorder()
    with recorder.attach_to(model):
        assert torch.equal(model(x), expected)
    assert [len(counts) for counts in recorder.glia.values()] == [5, 5, 6, 6]
