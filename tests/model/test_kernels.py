import pytest
import torch

from strop.model import kernels, native
from tests.tiny import relative_error

pytestmark = pytest.mark.skipif(not native.accepts(64), reason="there is no C compiler with OpenMP")


def random(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


CASES = {
    "rms_norm": lambda rows: (random(rows, 3, 64), random(64), 1e-5),
    "rope": lambda rows: (random(rows, 3, 64), torch.randn(rows, 32), torch.randn(rows, 32)),
    "swiglu": lambda rows: (random(rows, 96, scale=30), random(rows, 96)),
}


@pytest.mark.parametrize("rows", [1, 67, 400])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_and_its_gradient_match_the_twin(name, rows, request):
    torch.manual_seed(rows)
    arguments = CASES[name](rows)
    inputs = [value for value in arguments if getattr(value, "requires_grad", False)]
    upstream = torch.randn_like(arguments[0])

    def run():
        out = getattr(kernels, name)(*arguments)
        return type(out.grad_fn), [out.detach(), *torch.autograd.grad(out, inputs, upstream)]

    kernel, fused = run()
    request.getfixturevalue("twins")
    twin, plain = run()
    assert kernel is not twin
    assert max(map(relative_error, fused, plain)) < 1e-5


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 32, 1000])
@torch.inference_mode()
def test_linear_matches_torch_and_each_row_ignores_the_others(rows):
    torch.manual_seed(rows)
    x, weight, bias = torch.randn(rows, 192), torch.randn(44, 192), torch.randn(44)
    out = kernels.linear(x, weight, bias)
    assert relative_error(out, x.double() @ weight.double().T + bias) < 1e-6
    assert torch.equal(out[-1:], kernels.linear(x[-1:], weight, bias))


def test_without_a_compiler_there_are_no_kernels(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert native._library.__wrapped__() is None
