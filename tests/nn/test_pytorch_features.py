"""PyTorch's features give correct results for our layers, and for models that were converted."""

import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import onnxruntime
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torchvision import models

from lightning_bio.nn import (
    DendriticConv2d,
    DendriticLinear,
    Glia,
    GliaLSTMLayer,
    GliaRNNLayer,
    SparseLinear,
    add_dendrites,
    add_glia,
)
from tests.nn.retrofit_models import GatedNetwork, TransposingNetwork, create_resnet, list_glia

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

IS_EXHAUSTIVE = bool(os.environ.get("LIGHTNING_BIO_ALL_IDIOMS"))
VECTOR_SHAPE = (3, 4)
SEQUENCE_SHAPE = (3, 2, 8)
IMAGE_SHAPE = (3, 3, 32, 32)

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-3)
add_sensitive_glia = partial(add_glia, theta=0.1)


class FirstOutput(nn.Module):
    """Returns the first element of the output of `module`."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)[0]


class RepeatedGlia(nn.Module):
    """Calls one `Glia` on two different inputs before the backward pass."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), Glia(4, count=13), nn.Linear(4, 4))

    def forward(self, x):
        return self.body(self.body(x))


class ParallelModels(nn.ModuleList):
    """Calls each of its models on the input with the same index."""

    def forward(self, *inputs):
        return [model(x) for model, x in zip(self, inputs, strict=True)]


def load_bert():
    directory = os.environ.get("LIGHTNING_BIO_BERT")
    if not directory:
        pytest.skip("LIGHTNING_BIO_BERT names no directory with a pretrained BERT")
    from transformers import AutoModel

    model = AutoModel.from_pretrained(directory, num_hidden_layers=1, add_pooling_layer=False)
    return FirstOutput(model)


def create_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)


def create_mobilenet():
    create_block = partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [create_block(8, 3, 8, 8, True, "RE", 2), create_block(8, 3, 16, 8, True, "HS", 1)]
    return models.MobileNetV3(blocks, last_channel=16, num_classes=5)


def create_efficientnet():
    create_block = models.efficientnet.MBConvConfig
    blocks = [create_block(1, 3, 2, 8, 8, 1), create_block(2, 3, 1, 8, 8, 1)]
    return models.EfficientNet(blocks, dropout=0.2, num_classes=5)


def create_vgg():
    features = models.vgg.make_layers([4, "M", 8])
    with torch.device("meta"):  # the classifier has 120 million weights, whatever the features
        model = models.VGG(features, init_weights=False)
    model.classifier[0] = nn.Linear(8 * 7 * 7, 16)
    model.classifier[3] = nn.Linear(16, 16)
    model.classifier[6] = nn.Linear(16, 5)
    return model


FAMILIES = {
    "resnet": partial(create_resnet, block_count=1),
    "densenet": lambda: models.DenseNet(4, (2, 1), 8, num_classes=5, memory_efficient=True),
    "mobilenet": create_mobilenet,
    "vit": lambda: models.VisionTransformer(
        32, 8, 2, 2, 8, 16, num_classes=5, representation_size=4
    ),
    "convnext": lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)], layer_scale=1),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [4, 4], num_classes=5),
    "efficientnet": create_efficientnet,
    "vgg": create_vgg,
}


def define_family_case(convert, family):
    return lambda: convert(FAMILIES[family]()), IMAGE_SHAPE


# Each case has a function that creates the model, and the input's shape or None for tokens.
LAYER_CASES = {
    "Glia": (RepeatedGlia, VECTOR_SHAPE),
    "learned Glia": (
        lambda: Glia(4, count=3, coupling="gain", spread=0.2, learn=True),
        VECTOR_SHAPE,
    ),
    "DendriticLinear": (lambda: DendriticLinear(8, 40, 3), SEQUENCE_SHAPE),
    "DendriticConv2d": (lambda: DendriticConv2d(2, 3, 3, 4, padding=1), (16, 2, 4, 4)),
    "SparseLinear": (lambda: SparseLinear(8, 40, 3), SEQUENCE_SHAPE),
    "GliaLSTMLayer": (
        lambda: FirstOutput(GliaLSTMLayer(8, 6, theta=0.05, batch_first=True)),
        SEQUENCE_SHAPE,
    ),
    "GliaRNNLayer": (
        lambda: FirstOutput(GliaRNNLayer(8, 6, theta=0.1, bidirectional=True)),
        (4, 3, 8),  # enough steps to end a refractory period
    ),
}
CONVERTED_CASES = {
    "functions with glia": (lambda: add_sensitive_glia(TransposingNetwork()), (3, 3, 5)),
    "functions with dendrites": (lambda: add_dendrites(GatedNetwork()), VECTOR_SHAPE),
    "encoder with glia": (lambda: add_sensitive_glia(create_encoder()), SEQUENCE_SHAPE),
    "encoder with dendrites": (lambda: add_dendrites(create_encoder()), SEQUENCE_SHAPE),
    "resnet with glia": define_family_case(add_sensitive_glia, "resnet"),
}
BERT_CASES = {
    "BERT with glia": (lambda: add_sensitive_glia(load_bert()), None),
    "BERT with dendrites": (lambda: add_dendrites(load_bert()), None),
}
# Compiling or exporting takes seconds per model, and these make no new kind of call.
LARGE_CASES = {
    "two-layer GliaLSTMLayer": (lambda: FirstOutput(GliaLSTMLayer(8, 6, 2, theta=0.05)), (5, 3, 8)),
    **{
        f"{family} with glia": define_family_case(add_sensitive_glia, family)
        for family in ("densenet", "mobilenet", "vit", "convnext", "swin", "efficientnet")
    },
    **{
        f"{family} with dendrites": define_family_case(add_dendrites, family)
        for family in ("mobilenet", "vit", "convnext", "swin")
    },
}
CASES = LAYER_CASES | CONVERTED_CASES | BERT_CASES | LARGE_CASES
TRACED_CASES = [case for case in CASES if IS_EXHAUSTIVE or case not in LARGE_CASES]


@cache
def create_template(case):
    """Return the model of `case` after one forward pass in training mode, and its input."""
    torch.manual_seed(0)
    create_model, shape = CASES[case]
    model = create_model().train()
    x = torch.randn(shape) if shape else torch.randint(1000, 2000, (3, 7))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "head" in name:  # some heads are initialised to 0
                parameter.add_(torch.randn_like(parameter) / 10)
        model(x)
    return model, x


def prepare_case(case):
    """Return a new copy of the model of `case` in evaluation mode, its input and its output."""
    model, x = create_template(case)
    model = copy.deepcopy(model).eval()
    return model, x, model(x).detach()


def run_training_step(model, compute_output):
    """Return the output, gradients and glia levels of a step on a copy of `model`."""
    model = copy.deepcopy(model).train()
    torch.manual_seed(1)
    output = compute_output(model)
    (output * torch.randn(output.shape)).sum().backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return output, grads, [glia.level for glia in list_glia(model)]


@pytest.mark.parametrize("case", CASES)
def test_copied_and_pickled_models_give_the_same_output_and_can_train(case):
    model, x, expected = prepare_case(case)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for model_copy in copy.deepcopy(model), torch.load(file, weights_only=False):
        assert_close(model_copy(x), expected)
        model_copy.train()(x).sum().backward()


@pytest.mark.parametrize("case", CASES)
def test_inference_mode_gives_the_same_output(case):
    model, x, expected = prepare_case(case)
    with torch.inference_mode():
        assert_close(model(x), expected)


@pytest.mark.parametrize("case", CASES)
def test_averaging_equal_weights_preserves_the_output(case):
    model, x, expected = prepare_case(case)
    # Any decay but 0.5 would round down BERT's integer buffer of positions.
    decay = 0.9 if x.is_floating_point() else 0.5
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(model)
    assert_close(averaged(x), expected)
    model.load_state_dict(averaged.module.state_dict())
    assert_close(model(x), expected)


@pytest.mark.parametrize("case", CASES)
def test_gradient_checkpointing_equals_a_plain_step(case):
    model, x, _ = prepare_case(case)
    x = x.clone().requires_grad_(x.is_floating_point())
    expected = run_training_step(model, lambda model: model(x) + model(x))

    def call_checkpointed_twice(model, **options):
        return checkpoint(model, x, **options) + checkpoint(model, x, **options)

    # The reentrant implementation needs an input that requires a gradient.
    for use_reentrant in (False, True) if x.requires_grad else (False,):
        compute_output = partial(call_checkpointed_twice, use_reentrant=use_reentrant)
        assert_close(run_training_step(model, compute_output), expected)


@pytest.mark.parametrize("case", CASES)
def test_concurrent_threads_get_the_same_output(case):
    model, x, expected = prepare_case(case)
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(model, [x] * 12)), [expected] * 12)


def compile_model(model):
    # DenseNet checkpoints within a method whose activation calls are counted.
    is_one_graph = not isinstance(model, models.DenseNet)
    return torch.compile(model, backend="aot_eager", fullgraph=is_one_graph)


@pytest.mark.parametrize("case", TRACED_CASES)
def test_compiled_evaluation_equals_eager(case):
    model, x, expected = prepare_case(case)
    torch.compiler.reset()
    with torch.no_grad():
        output = compile_model(model)(x)
    assert_close(output, expected)


@pytest.mark.parametrize("case", TRACED_CASES)
def test_compiled_training_step_equals_eager(case):
    model, x, _ = prepare_case(case)
    torch.compiler.reset()
    actual = run_training_step(model, lambda model: compile_model(model)(x))
    assert_close(actual, run_training_step(model, lambda model: model(x)))


@pytest.mark.parametrize("nesting", ["compiled outside", "compiled inside", "reentrant"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"] if IS_EXHAUSTIVE else ["aot_eager"])
def test_compiled_and_checkpointed_step_equals_a_plain_step(nesting, backend):
    model = RepeatedGlia()
    x = torch.randn(VECTOR_SHAPE, requires_grad=True)
    call_checkpointed = partial(checkpoint, use_reentrant=nesting == "reentrant")

    def compute_output(model):
        if nesting == "compiled outside":
            return torch.compile(lambda x: call_checkpointed(model, x), backend=backend)(x)
        return call_checkpointed(torch.compile(model, backend=backend), x)

    torch.compiler.reset()
    expected = run_training_step(model, lambda model: model(x))
    assert_close(run_training_step(model, compute_output), expected)


@cache
def export_cases(cases):
    """Export all `cases` as one model, since each conversion to ONNX has seconds of overhead.

    Returns:
        The outputs by case: of the exported program, of the model afterwards, and of ONNX Runtime.
    """
    case_models, inputs, _ = zip(*map(prepare_case, cases), strict=True)
    model = ParallelModels(case_models).eval()
    program = torch.export.export(model, inputs)
    outputs = {"program": program.module()(*inputs), "model afterwards": model(*inputs)}
    onnx_model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString())
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    outputs["onnx"] = map(torch.tensor, session.run(None, feeds))
    return {runtime: dict(zip(cases, values, strict=True)) for runtime, values in outputs.items()}


@pytest.mark.parametrize("runtime", ["program", "model afterwards", "onnx"])
@pytest.mark.parametrize("case", TRACED_CASES)
def test_export_preserves_the_output(case, runtime):
    _, _, expected = prepare_case(case)
    small_cases = (*LAYER_CASES, *CONVERTED_CASES)
    outputs = export_cases(small_cases if case in small_cases else (case,))
    assert_close(outputs[runtime][case], expected)


@pytest.mark.parametrize(
    "case",
    ["DendriticLinear", "DendriticConv2d", "GliaRNNLayer", "two-layer GliaLSTMLayer"],
)
def test_second_derivatives_of_a_kernel_equal_those_in_float64(case):
    def compute_penalty_gradient(dtype):
        model, x = create_template(case)
        model = copy.deepcopy(model).to(dtype)
        x = x.to(dtype, copy=True).requires_grad_()
        if case == "DendriticLinear" and dtype == torch.float64:
            # torch's `embedding_bag` has no second derivative.
            output = torch.einsum("bsi,nji->bsnj", x, model.dense_weight()).amax(3)
        else:
            output = model(x)
        (grad_x,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        grad_x.square().sum().backward()
        return next(model.parameters()).grad

    expected = compute_penalty_gradient(torch.float64)
    assert_close(compute_penalty_gradient(torch.float32), expected, check_dtype=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_glia_preserve_the_output_of_a_model_and_of_its_slices(family):
    original = FAMILIES[family]().eval()
    x = torch.randn(IMAGE_SHAPE)
    model = add_glia(copy.deepcopy(original), x, count=0)
    assert torch.equal(model(x), original(x))
    if hasattr(model, "features"):
        assert torch.equal(model.features[:2](x), original.features[:2](x))
