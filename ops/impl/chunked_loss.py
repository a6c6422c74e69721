"""A head with its loss over classes, computed for a chunk of rows at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .products import FastLinear, fast_linear
from .recompute import GLOBAL_HOOK_TABLES, has_foreign_hook, hook_tables, is_eager


def linear_cross_entropy(
    head: nn.Module, x: Tensor, labels: Tensor, rows: int, positions: slice | None = None, **options: Any
) -> Tensor:
    """`F.cross_entropy` of `head(x)[:, positions]`, with the logits of at most `rows` rows at a time."""
    if is_eager(x) and labels.numel() > rows and is_bare_linear(head):
        x = x if positions is None else x[:, positions]
        loss = linear_loss(head, x.flatten(0, -2), labels.long().flatten(), rows, **options)
    else:
        logits = head(x) if positions is None else head(x)[:, positions]
        loss = F.cross_entropy(logits.flatten(0, -2), labels.long().flatten(), **options)
    return loss.view_as(labels) if options.get("reduction") == "none" else loss


def is_bare_linear(layer: nn.Module) -> bool:
    """Whether no hook, adapter or sharding would miss it if the layer were not called."""
    if type(layer) not in (nn.Linear, FastLinear) or type(layer.weight) not in (Tensor, nn.Parameter):
        return False
    # Registering a backward hook marks a module for good, so ask one that only shares the tables.
    twin = nn.Module()
    vars(twin).update({name: value for name, value in vars(layer).items() if isinstance(value, dict)})
    forward = hook_tables(twin.register_forward_pre_hook, twin.register_forward_hook)
    backward = hook_tables(twin.register_full_backward_pre_hook, twin.register_full_backward_hook)
    return not ("forward" in vars(layer) or any(forward + backward) or has_foreign_hook(GLOBAL_HOOK_TABLES))


def linear_loss(head: Any, x: Tensor, labels: Tensor, rows: int, **options: Any) -> Tensor:
    """For an `nn.Linear` on `[N, width]`. With a plain loss, no product is computed twice."""
    weight, bias, ignored = head.weight, head.bias, options.get("ignore_index", -100)
    # The gradient of the weight is saved in place of the logits, and must be the smaller.
    pays = len(x) > rows if weight.requires_grad else x.requires_grad and len(weight) > 2 * x.shape[1]
    if not (pays and can_fuse(x, options) and len(counted := (labels != ignored).nonzero()[:, 0])):
        return loss_in_chunks(lambda part, _: fast_linear(part, weight, bias), x, labels, rows, **options)
    if len(counted) < len(labels):
        x, labels = x[counted], labels[counted]
    apply: Any = LinearCrossEntropy.apply
    total: Tensor = apply(x, weight, bias, labels, math.ceil(len(x) / rows), ignored)
    total = total if options.get("reduction") == "sum" else total / len(labels)
    return total if torch.is_autocast_enabled(x.device.type) else total.to(x.dtype)


def can_fuse(x: Tensor, options: dict[str, Any]) -> bool:
    """In float16, gradients must be scaled first, so they cannot be worked out ahead of the backward pass."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    is_plain = options.get("weight") is None and not options.get("label_smoothing")
    is_reduced = options.get("reduction") != "none"
    return is_plain and is_reduced and dtype != torch.float16 and torch.is_grad_enabled()


def loss_in_chunks(
    head: Callable[[Tensor, slice], Tensor],
    x: Tensor,
    labels: Tensor,
    rows: int,
    loss: Callable[..., Tensor] = F.cross_entropy,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """`head` takes some rows of `x`, and their place. Several chunks run again in the backward pass."""

    def losses_of(part: Tensor, own: Tensor, start: int) -> Tensor:
        return loss(head(part, slice(start, start + len(part))), own, reduction="none", **options)

    if len(x) <= rows:
        losses = losses_of(x, labels, 0)
    else:
        size = math.ceil(len(x) / math.ceil(len(x) / rows))
        chunks = zip(torch.split(x, size), torch.split(labels, size), range(0, len(x), size), strict=True)
        losses = torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "mean":
        counted, weight = labels != options.get("ignore_index", -100), options.get("weight")
        total = total / (counted if weight is None else weight[labels[counted]].to(total.dtype)).sum()
    return total.to(losses.dtype)


class LinearCrossEntropy(torch.autograd.Function):
    """The sum of the losses. It works out the gradients while it has each chunk's logits, and saves those."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, chunks: int, ignored: int
    ) -> Tensor:
        kind, needs = x.device.type, ctx.needs_input_grad[:3]
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        sources = [
            tensor if tensor is None else nn.Parameter(tensor.detach(), need)
            for tensor, need in zip((x, weight, bias), needs, strict=True)
        ]
        # The caller's hooks for saved tensors, such as those of checkpointing, must not see the inner graphs.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
            total, gradients = loss_and_gradients(sources, labels, chunks, ignored)
        ctx.save_for_backward(x, weight, bias, labels, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, labels, *gradients = ctx.saved_tensors
        needs = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # A second derivative is wanted. Through views, no hook fires here.
            sources: Any = [
                tensor if tensor is None else tensor.view_as(tensor) for tensor in (x, weight, bias)
            ]
            with torch.autocast(*ctx.autocast):
                total = F.cross_entropy(F.linear(*sources), labels, reduction="sum")
            wanted = [source for source, need in zip(sources, needs, strict=True) if need]
            gradients = list(torch.autograd.grad(total, wanted, create_graph=True))
        scaled = (gradient * grad for gradient in gradients)
        return *[next(scaled) if need else None for need in needs], None, None, None


def loss_and_gradients(
    sources: list[Any], labels: Tensor, chunks: int, ignored: int
) -> tuple[Tensor, list[Tensor]]:
    """The gradients are for those of the input, the weight and the bias that require one."""
    x, weight, bias = sources
    wide = torch.promote_types(x.dtype, torch.float32)
    total, of_rows, sums = x.new_zeros((), dtype=wide), [], list[Tensor]()
    for rows, own in zip(x.chunk(chunks), labels.chunk(chunks), strict=True):
        rows = nn.Parameter(rows, x.requires_grad)
        with torch.enable_grad():
            logits = fast_linear(rows, weight, bias)
        # The gradient of the logits is their softmax, less 1 at the label. It takes their place in memory.
        scores = logits.detach().to(wide)
        scores -= scores.amax(-1, keepdim=True)
        total += F.nll_loss(scores, own, ignore_index=ignored, reduction="sum")
        normalizers = scores.exp_().sum(-1, keepdim=True)
        total += normalizers.log().sum()
        scores.div_(normalizers)[torch.arange(len(own), device=own.device), own] -= 1
        gradient = logits.detach().copy_(scores)
        del scores
        wanted = [tensor for tensor in (rows, weight, bias) if tensor is not None and tensor.requires_grad]
        gradients = list(torch.autograd.grad(logits, wanted, gradient))
        of_rows += [gradients.pop(0)] if x.requires_grad else []
        # In 16 bits, a long sum would lose its last terms.
        sums = list(map(Tensor.add_, sums, gradients)) if sums else [each.to(wide) for each in gradients]
        del logits, gradient, gradients
    return total, [torch.cat(of_rows), *sums] if of_rows else sums
