"""Matrix products at the device's full speed, and their accumulation in float32.

torch sends a float32 product on a CPU to MKL, which uses only half the width of an AMD's AVX-512.
oneDNN is in the same wheel and uses all of it. The choice between them follows the CPU and the
shapes, never a timing, so that a rerun gives the same bits.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from packtrain import console

# Every linear layer, matmul and einsum ends in one of these operators. The last two positional
# arguments of each are its factors.
_OPERATORS = ("mm", "mm.out", "addmm", "addmm_", "addmm.out", "bmm", "bmm.out", "baddbmm")
# The smallest product for oneDNN, in multiplications. Below it, the call costs more than it saves.
_SMALLEST = 2**22

_is_routed = False  # whether the operators are replaced right now

# ---------------------------------------------------------------- the CPU


def cpu_has(*features: str) -> bool:
    """Whether this CPU has any of these features, named as in torch.cpu.get_capabilities()."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def is_amd() -> bool:
    """Whether AMD made this CPU."""
    return cpu_has("sse4a")  # no other maker has it, and a virtual machine may hide the CPU's name


def has_fast_bf16() -> bool:
    """Whether this CPU has instructions for bf16 products, and torch can use them."""
    return torch.backends.mkldnn.is_available() and cpu_has("avx512_bf16", "amx_bf16")


# ---------------------------------------------------------------- float32 products on oneDNN


@contextlib.contextmanager
def at_full_rate(device: torch.device) -> Iterator[None]:
    """Run the block's large float32 products on the CPU's fastest library, in backward too."""
    if device.type != "cpu" or _is_routed or not prefers_onednn():
        yield
        return
    with _routed_to_onednn():
        yield


@functools.cache
def prefers_onednn() -> bool:
    """Whether float32 products should go to oneDNN: on an AMD with AVX-512, if they stay exact."""
    if not (is_amd() and cpu_has("avx512_f") and torch.backends.mkldnn.is_available()):
        return False
    try:
        with _routed_to_onednn():
            _check_float32_is_exact()
    except (AttributeError, RuntimeError, TypeError) as error:
        console.notice(
            "float32 products stay on torch's default library, which is slower on this CPU: "
            f"{error}"
        )
        return False
    return True


def best_attention(device: torch.device) -> str:
    """The kernel to ask patches.py for, if the user has named none."""
    # The products inside SDPA are MKL's. Where oneDNN's are faster, so is attention made of them.
    return "blocks" if device.type == "cpu" and prefers_onednn() else "auto"


def enough_tokens(layers: nn.ModuleList) -> int:
    """The length of micro-batch from which a CPU runs these layers at full speed.

    A longer one only takes memory, and leaves the cache.
    """
    # A Zen 5's products are twice as fast, so in a narrow layer the calls around them weigh more.
    is_zen_5 = is_amd() and cpu_has("avx512_vp2intersect")
    weights = sum(weight.numel() for weight in layers.parameters())
    is_narrow = weights < 5_000_000 * len(layers)
    return 1536 if is_zen_5 and is_narrow else 640


def _check_float32_is_exact() -> None:
    """Raise if the library rounds factors, which shows in a product with the identity matrix."""
    with torch.autocast("cpu", enabled=False):
        values = torch.linspace(1, 2, 256**2, dtype=torch.float32, device="cpu").view(256, 256)
        identity = torch.eye(256, dtype=torch.float32, device="cpu")
        keeps_left = torch.equal(values @ identity, values)
        keeps_right = torch.equal(identity @ values.T, values.T)
    if not (keeps_left and keeps_right):
        raise RuntimeError("oneDNN rounds their factors.")


@contextlib.contextmanager
def _routed_to_onednn() -> Iterator[None]:
    """Replace torch's CPU kernels for products with ones that send large products to oneDNN.

    torch picks oneDNN when a setting allows it to round float32 to bf16. oneDNN only does round
    with AMX, which an AMD lacks. The setting is switched on for one product at a time, since it
    slows the tiny products inside SDPA.
    """
    global _is_routed
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    usual_precision = setting.fp32_precision

    def product(
        stock: Callable[..., Tensor], dispatch_keys: object, *operands: Tensor, **options: object
    ) -> Tensor:
        a, b = operands[-2:]
        columns = b.shape[-1] if b.dim() else 0
        if a.dtype != torch.float32 or columns <= 2 or a.numel() * columns < _SMALLEST:
            return stock(dispatch_keys, *operands, **options)
        setting.fp32_precision = "bf16"
        try:
            return stock(dispatch_keys, *operands, **options)
        finally:
            setting.fp32_precision = usual_precision

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
            for name in _OPERATORS:
                stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
                library.impl(name, functools.partial(product, stock), "CPU", with_keyset=True)
        _is_routed = True
        try:
            yield
        finally:
            _is_routed = False


# ---------------------------------------------------------------- accumulating in float32


def product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype that a matrix product with this operand runs in: autocast's, or else its own."""
    device_type = operand.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return operand.dtype


def add_product(
    total: Tensor, a: Tensor, b: Tensor, headroom: int = 1, overwrite: bool = False
) -> None:
    """Do total += a @ b, where `total` is float32 and the factors may be in half precision.

    With `overwrite`, `total` is not read, and so need not be zeroed first. Where the device can
    only give the product in half precision, b is divided by `headroom` first, against overflow, and
    the product is multiplied by it as it is added.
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
    """Whether this device can write a product of half-precision factors in float32."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    if _widening_passes_trial(device, dtype):
        return True
    console.notice(
        "this GPU's products can't add to a float32 gradient, so that takes a pass more, "
        "and is slower."
    )
    return False


def _widening_passes_trial(device: torch.device, dtype: torch.dtype) -> bool:
    """Overwrite a total with a product of small integers, add it again, and check the result."""
    factors = torch.arange(16 * 24, device=device).remainder(7).view(16, 24).to(dtype)
    # These are slices, as the parts of a joined product's gradient are.
    a = factors[:, :8].T
    b = factors[:, 8:]
    total = torch.full((8, 16), torch.nan, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
        expected = 2 * (a.float()[:, :, None] * b.float()).sum(1)
        return torch.equal(total, expected)
    except RuntimeError:
        return False
