"""onnxscript's optimiser, with only those rules that leave the results as they are.

Its others take `x + 1e-8` for `x`, drop the reshapes around a product and the sum of a scatter, and merge
clamps wrongly.
"""

from typing import Any

from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as rules

_TIMES_ONE = pattern.RewriteRule(
    lambda op, x: op.Mul(x, pattern.Constant(1, rel_tol=0, abs_tol=0)), lambda op, x: op.Identity(x)
)
_RULES = (
    *_TIMES_ONE.commute(),
    rules.dropout_zero_rule,
    rules.dropout_inference_rule,
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.reshape_reshape_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
)


def simplify(model: ir.Model, keep_weights: bool) -> None:
    def should_fold(node: Any) -> bool | None:
        is_weight = node.op_type in ("Transpose", "Cast") and len(node.inputs[0].shape or ()) > 1
        return False if is_weight and keep_weights else None

    optimizer.inline(model)
    optimizer.remove_unused_nodes(model)
    for _ in range(2):
        optimizer.fold_constants_ir(model, onnx_shape_inference=True, should_fold=should_fold)
        rewriter.rewrite(model, _RULES)
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
