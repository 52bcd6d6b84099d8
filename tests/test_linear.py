"""pipeline.linear against torch's own, in float64 where rounding would blur the comparison."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.errors import Unsupported

torch = pytest.importorskip("torch")
F = torch.nn.functional
ACTIVATIONS = {None: lambda y: y, "relu": F.relu, "gelu": lambda y: F.gelu(y, approximate="tanh")}
ACTIVATIONS["swiglu"] = lambda y: F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


INPUTS = {
    "vector": lambda: leaf(7),
    "batches": lambda: leaf(2, 3, 4, 7),
    "no rows": lambda: leaf(2, 0, 7),
    "transposed": lambda: leaf(7, 3).T,
    "permuted": lambda: leaf(3, 2, 7).transpose(0, 1),
    "unaligned": lambda: leaf(3, 9)[:, 1:8],
    "every other": lambda: leaf(3, 14)[:, ::2],
    "broadcast": lambda: leaf(1, 7).expand(4, 7),
    "last token": lambda: leaf(2, 3, 7)[:, -1:],
    "negated": lambda: leaf(3, 7)._neg_view(),
}


def assert_as_torch(x, weight, bias, activation=None):
    given = [each for each in (x, weight, bias) if each is not None]
    expected = ACTIVATIONS[activation](F.linear(x, weight, bias))
    actual = pipeline.linear(x, weight, bias, activation)
    torch.testing.assert_close(actual, expected)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, given, gradient) for y in (actual, expected))
    )
    with torch.no_grad():
        for _ in range(2):  # the second call takes the kept plan
            torch.testing.assert_close(pipeline.linear(x, weight, bias, activation), expected)


@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
def test_outputs_and_gradients_are_torchs(x):
    for weight in (leaf(5, 7), leaf(7, 5).T, leaf(10, 14)[::2, ::2]):
        for bias, activation in ((None, None), (leaf(5), "relu"), (leaf(10)[::2], "gelu")):
            assert_as_torch(x(), weight, bias, activation)


def test_swiglu_halves_the_width():
    for x in (leaf(2, 3, 7), leaf(0, 7)):
        assert_as_torch(x, leaf(6, 7), leaf(6), "swiglu")
    with pytest.raises(ValueError, match="as many of up's"):
        pipeline.linear(leaf(3, 7), leaf(5, 7), activation="swiglu")


def test_the_odd_shapes_that_torch_takes():
    assert_as_torch(leaf(3, 0), leaf(5, 0), leaf(5), "relu")
    assert_as_torch(leaf(3, 7), leaf(0, 7), leaf(0))
    assert_as_torch(leaf(3, 1), leaf(1, 1), leaf(1))
    assert_as_torch(leaf(3, 7), leaf(7), None)
    assert_as_torch(leaf(3, 7), leaf(5, 7), leaf())
    assert_as_torch(leaf(3, 7), leaf(5, 7), leaf(3, 5), "gelu")


def test_second_derivatives_and_a_change_in_place():
    assert torch.autograd.gradgradcheck(pipeline.linear, (leaf(2, 2, 3), leaf(2, 3), leaf(2)))
    x = leaf(2, 2, 3)
    pipeline.linear(x, torch.ones(4, 3).double()).mul_(2).sum().backward()
    assert (x.grad == 8).all()


def test_both_gradients_run_on_our_kernels():
    with torch.profiler.profile() as profile:
        pipeline.linear(leaf(2, 3, 7), leaf(5, 7), leaf(5)).sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("gemm_pipeline::linear") == 3 and not any("mm" in n[-3:] for n in names)


def test_autocast_multiplies_in_its_type_and_leaves_gradients_in_the_parameters():
    x, weight, bias = (leaf(*shape, dtype=torch.float32) for shape in ((9, 33), (5, 33), (5,)))
    with torch.autocast("cpu", torch.bfloat16):
        y = pipeline.linear(x, weight, bias)
        assert pipeline.linear(x.double(), weight.double()).dtype == torch.float64
    assert y.dtype == torch.bfloat16
    pipeline.assert_product(x.bfloat16(), weight.bfloat16().T, y, bias=bias.bfloat16())
    y.sum().backward()
    assert weight.grad.dtype == torch.float32
    pipeline.assert_product(torch.ones_like(y).T, x.bfloat16(), weight.grad.bfloat16())


@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
def test_the_operator_passes_opcheck(activation):
    assert callable(pipeline.linear)  # which registers it
    arguments = (leaf(2, 3, 7), leaf(7, 6).T.detach().requires_grad_(), leaf(6), activation)
    torch.library.opcheck(torch.ops.gemm_pipeline.linear, arguments)
    assert torch.autograd.gradcheck(torch.ops.gemm_pipeline.linear, arguments, fast_mode=True)


def test_the_default_compiler_lowers_it():
    x, weight = torch.randn(3, 7), torch.randn(5, 7)
    compiled = torch.compile(pipeline.linear, fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), F.linear(x, weight))


def test_it_compiles_whole_and_once_for_all_sizes():
    linear, weight, bias = pipeline.linear, leaf(5, 7), leaf(5)
    compiled = torch.compile(
        lambda x: linear(x, weight, bias, "relu"), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for stance, shape in (("default", (2, 3, 7)), ("fail_on_recompile", (4, 9, 7))):
        x = leaf(*shape)
        with torch.compiler.set_stance(stance):
            results = compiled(x), F.linear(x, weight, bias).relu()
        torch.testing.assert_close(
            *((y, torch.autograd.grad(y.sum(), (x, weight))) for y in results)
        )


def test_threads_get_their_own_results():
    weight, inputs = torch.randn(96, 64), [torch.randn(2, 1 + m % 7, 64) for m in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: pipeline.linear(x, weight), inputs))
    torch.testing.assert_close(results, [F.linear(x, weight) for x in inputs], atol=1e-4, rtol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_torchs_threads_finishes_a_large_product(threads):
    x, weight = (torch.randint(-3, 4, (rows, 256)).float() for rows in (200, 520))
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(pipeline.linear(x, weight), F.linear(x, weight))
    finally:
        torch.set_num_threads(usual)


def test_each_new_m_is_multiplied_in_full():
    x, weight = (torch.randint(-3, 4, (rows, 24)).float() for rows in (150, 10))
    for m in torch.randperm(151).tolist():
        assert torch.equal(pipeline.linear(x[:m], weight), F.linear(x[:m], weight))


def test_bad_arguments_are_named():
    x, weight = torch.ones(3, 7), torch.ones(5, 7)
    for arguments, error, words in (
        ((x, weight.T), RuntimeError, r"\[3, 7\] and \[7, 5\]"),
        ((x, weight.double()), RuntimeError, "weight is torch.float64"),
        ((x.long(), weight.long()), TypeError, "not torch.int64"),
        ((x.numpy(), weight), TypeError, "torch tensors"),
        ((x.to_sparse(), weight), TypeError, "dense"),
        ((x, weight, None, "tanh"), ValueError, "tanh"),
        ((x, weight, torch.ones(1), "tanh"), ValueError, "tanh"),
    ):
        with pytest.raises(error, match=words):
            pipeline.linear(*arguments)
    with pytest.raises(Unsupported, match="forward-mode"):
        torch.func.jvp(lambda x: pipeline.linear(x, weight), (x,), (x,))
    assert pipeline.linear(x.to("meta"), weight.to("meta")).shape == (3, 5)


@pytest.mark.filterwarnings("error")
def test_gemm_warns_that_it_records_no_gradient():
    a, b = leaf(3, 7).detach(), leaf(7, 5)
    with torch.no_grad():
        expected = pipeline.gemm(a, b)
    with pytest.warns(UserWarning, match="records no gradients") as caught:
        assert torch.equal(pipeline.gemm(a, b), expected)
    assert caught[0].filename == __file__
