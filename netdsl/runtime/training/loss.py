"""A head with its loss over classes, computed for a chunk of rows at a time."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from netdsl.analysis.packing import chunk_rows
from netdsl.operators.positions import Labels

if TYPE_CHECKING:
    from ops.impl.products import fast_linear
else:
    from netdsl.ops.impl.products import fast_linear


class Head(NamedTuple):
    #: `[rows, width] -> [rows, classes]`
    run: Callable[[Tensor], Tensor]
    classes: int
    #: The layer, if the head is nothing else.
    linear: nn.Linear | None
    #: Dropout is drawn for all rows at once.
    is_random: bool


def head_loss(head: Head, x: Tensor, labels: Tensor, loss: Labels, weight: Tensor | None) -> Tensor:
    chunks = 1 if head.is_random else math.ceil(len(x) / chunk_rows(x.shape[1], head.classes))
    layer = head.linear
    if layer is not None and torch.is_grad_enabled() and _can_fuse(x, loss):
        # The gradient of the weight is saved in place of the scores, and must be the smaller.
        pays = chunks > 1 if layer.weight.requires_grad else x.requires_grad and head.classes > 2 * x.shape[1]
        if pays and len(counted := (labels != loss.ignore_index).nonzero()[:, 0]):
            if len(counted) < len(labels):
                x, labels = x[counted], labels[counted]
            return _fused_loss(layer, x, labels, loss, chunks)
    return _chunked_loss(head.run, x, labels, loss, weight, chunks)


def _chunked_loss(
    head: Callable[[Tensor], Tensor],
    x: Tensor,
    labels: Tensor,
    loss: Labels,
    weight: Tensor | None,
    chunks: int,
) -> Tensor:
    """For any head of `[rows, width]`. With several chunks, the backward pass runs it again."""

    def losses_of(x: Tensor, labels: Tensor) -> Tensor:
        if not loss.takes_logits:
            return F.nll_loss(head(x), labels, weight, ignore_index=loss.ignore_index, reduction="none")
        options: Any = {"ignore_index": loss.ignore_index, "label_smoothing": loss.label_smoothing}
        return F.cross_entropy(head(x), labels, weight, reduction="none", **options)

    if chunks == 1:
        losses = losses_of(x, labels)
    else:
        pairs = zip(x.chunk(chunks), labels.chunk(chunks), strict=True)
        losses = torch.cat([checkpoint(losses_of, *pair, use_reentrant=False) for pair in pairs])
    if loss.reduction == "none":
        return losses
    total, counted = losses.sum(dtype=_wide(losses.dtype)), labels != loss.ignore_index
    if loss.reduction == "mean":
        total = total / (counted if weight is None else weight[labels[counted]].to(total.dtype)).sum()
    return total.to(losses.dtype)


def _can_fuse(x: Tensor, loss: Labels) -> bool:
    """In float16, gradients must be scaled first, so they cannot be worked out ahead of the backward pass."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    is_plain = loss.takes_logits and loss.class_weights is None and not loss.label_smoothing
    return is_plain and loss.reduction != "none" and dtype != torch.float16


def _fused_loss(layer: nn.Linear, x: Tensor, labels: Tensor, loss: Labels, chunks: int) -> Tensor:
    """For a linear head whose rows all have a label. No product is computed twice."""
    apply: Any = _LinearCrossEntropy.apply
    total: Tensor = apply(x, layer.weight, layer.bias, labels, chunks)
    total = total / len(labels) if loss.reduction == "mean" else total
    return total if torch.is_autocast_enabled(x.device.type) else total.to(x.dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _LinearCrossEntropy(torch.autograd.Function):
    """The sum of the losses. It works out the gradients while it has each chunk's logits, and saves those."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, chunks: int
    ) -> Tensor:
        kind, needs = x.device.type, ctx.needs_input_grad[:3]
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        sources = [
            tensor if tensor is None else nn.Parameter(tensor.detach(), need)
            for tensor, need in zip((x, weight, bias), needs, strict=True)
        ]
        # The caller's hooks for saved tensors, such as those of checkpointing, must not see the inner graphs.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
            total, gradients = _loss_and_gradients(sources, labels, chunks)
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
        return *[next(scaled) if need else None for need in needs], None, None


def _loss_and_gradients(sources: list[Any], labels: Tensor, chunks: int) -> tuple[Tensor, list[Tensor]]:
    """The gradients are for those of the input, the weight and the bias that require one."""
    x, weight, bias = sources
    total, of_rows, sums = x.new_zeros((), dtype=_wide(x.dtype)), [], list[Tensor]()
    for rows, own in zip(x.chunk(chunks), labels.chunk(chunks), strict=True):
        rows = nn.Parameter(rows, x.requires_grad)
        with torch.enable_grad():
            logits = fast_linear(rows, weight, bias)
        # The gradient of the logits is their softmax, less 1 at the label. It takes their place in memory.
        scores = logits.detach().to(total.dtype)
        scores -= scores.amax(-1, keepdim=True)
        total += F.nll_loss(scores, own, reduction="sum")
        normalizers = scores.exp_().sum(-1, keepdim=True)
        total += normalizers.log().sum()
        scores.div_(normalizers)[torch.arange(len(own), device=own.device), own] -= 1
        gradient = logits.detach().copy_(scores)
        del scores
        wanted = [tensor for tensor in (rows, weight, bias) if tensor is not None and tensor.requires_grad]
        gradients = list(torch.autograd.grad(logits, wanted, gradient))
        of_rows += [gradients.pop(0)] if x.requires_grad else []
        # In 16 bits, a long sum would lose its last terms.
        sums = (
            [a.add_(b) for a, b in zip(sums, gradients, strict=True)]
            if sums
            else [g.to(total.dtype) for g in gradients]
        )
        del logits, gradient, gradients
    return total, [torch.cat(of_rows), *sums] if of_rows else sums
