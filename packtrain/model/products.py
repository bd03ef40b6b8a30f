"""Matrix products at the device's real rate, and sums of them in float32.

torch sends a float32 product on a CPU to MKL, which uses only half the width of an AMD's AVX-512. oneDNN is in the
same wheel and uses all of it. The choice follows the CPU and the shapes, never a timing, so a rerun has the same bits.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from packtrain import console

# Each has its two factors as its last positional arguments. Every linear layer, matmul and einsum ends in one.
_OPERATORS = ("mm", "mm.out", "addmm", "addmm_", "addmm.out", "bmm", "bmm.out", "baddbmm")
# In multiplications. Below this, what a call to oneDNN costs is more than it saves.
_SMALLEST = 2**22


def cpu_has(*features: str) -> bool:
    """Whether this CPU has any of these, by their names in torch.cpu.get_capabilities()."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def is_amd() -> bool:
    return cpu_has("sse4a")  # no other maker has it, and a virtual machine may hide the CPU's name


def has_fast_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and cpu_has("avx512_bf16", "amx_bf16")


@functools.cache
def prefers_onednn() -> bool:
    """Whether float32 products should go to oneDNN: on an AMD with AVX-512, if they stay exact there."""
    if not (is_amd() and cpu_has("avx512_f") and torch.backends.mkldnn.is_available()):
        return False
    try:
        with _routed_to_onednn():
            _check_float32()
    except (AttributeError, RuntimeError, TypeError) as error:
        console.notice(
            f"float32 products stay on torch's default library, which is slower on this CPU: {error}"
        )
        return False
    return True


def _check_float32() -> None:
    """A product with the identity gives its other factor back exactly, unless the library rounds that."""
    with torch.autocast("cpu", enabled=False):
        values = torch.linspace(1, 2, 256**2, dtype=torch.float32, device="cpu").view(256, 256)
        identity = torch.eye(256, dtype=torch.float32, device="cpu")
        if not (
            torch.equal(values @ identity, values) and torch.equal(identity @ values.T, values.T)
        ):
            raise RuntimeError("oneDNN rounds their factors.")


_routing: list[bool] = []  # one entry while the operators are replaced


@contextlib.contextmanager
def at_full_rate(device: torch.device) -> Iterator[None]:
    """In this block, every large float32 product on the CPU runs on its fastest library, in backward passes too."""
    if device.type != "cpu" or _routing or not prefers_onednn():
        yield
        return
    with _routed_to_onednn():
        yield


@contextlib.contextmanager
def _routed_to_onednn() -> Iterator[None]:
    """torch picks oneDNN where it may round float32 to bf16. oneDNN does so only with AMX, which an AMD lacks.

    That setting is switched on for one product at a time, since it slows the tiny products inside SDPA.
    """
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = setting.fp32_precision

    def product(
        stock: Callable[..., Tensor], keys: object, *operands: Tensor, **options: object
    ) -> Tensor:
        a, b = operands[-2:]
        columns = b.shape[-1] if b.dim() else 0
        if a.dtype != torch.float32 or columns <= 2 or a.numel() * columns < _SMALLEST:
            return stock(keys, *operands, **options)
        setting.fp32_precision = "bf16"
        try:
            return stock(keys, *operands, **options)
        finally:
            setting.fp32_precision = before

    with contextlib.ExitStack() as undo:
        library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
            for name in _OPERATORS:
                stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
                library.impl(name, functools.partial(product, stock), "CPU", with_keyset=True)
        _routing.append(True)
        undo.callback(_routing.clear)
        yield


def product_dtype(operand: Tensor) -> torch.dtype:
    """What a matrix product with this operand runs in."""
    kind = operand.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else operand.dtype


def add_product(
    total: Tensor, a: Tensor, b: Tensor, headroom: int = 1, overwrite: bool = False
) -> None:
    """total += a @ b, where total is float32 and the others may be in half precision.

    With `overwrite`, total is not read, and so need not be zeroed first. Where the product can only come out in half
    precision, b is divided by `headroom` meanwhile.
    """
    beta = 0 if overwrite else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif _widens_products(total.device, a.dtype):
        torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    else:
        product = a @ (b if headroom == 1 else b / headroom)
        if overwrite:
            total.zero_()
        total.add_(product, alpha=headroom)


@functools.cache
def _widens_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a product in half precision can write its result in float32, and passes a trial."""
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device) < (8, 0)
    ):
        return False
    factors = torch.arange(16 * 24, device=device).remainder(7).view(16, 24).to(dtype)
    a, b = factors[:, :8].T, factors[:, 8:]  # slices, as of a joined product's gradient
    total = torch.full((8, 16), torch.nan, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
        if torch.equal(total, 2 * (a.float()[:, :, None] * b.float()).sum(1)):
            return True
    except RuntimeError:
        pass
    console.notice(
        "this GPU's products can't add to a float32 gradient, so that takes a pass more, and is slower."
    )
    return False
