"""The built-in operators: a module of declarations for each category, and their torch code in `impl/`."""

#: The operators of each module, so that a program imports only those that it calls.
CATEGORIES = {
    "dense": "linear",
    "activation": """
        relu relu6 silu mish hardswish hardsigmoid sigmoid tanh exp log sqrt abs quick_gelu gelu elu
        leaky_relu softplus softmax log_softmax prelu snake scale learned_scale clamp cast detach identity
        selu celu softsign tanhshrink logsigmoid
    """,
    "arithmetic": "add sub mul broadcast_add broadcast_mul where matmul",
    "normalization": """
        layer_norm rms_norm batch_norm group_norm instance_norm l2_norm adaptive_norm adaln_zero dy_tanh grn
        local_response_norm
    """,
    "sequence": "swiglu geglu reglu feed_forward moe hopfield feature_scale transformer_block",
    "embedding": """
        embedding pos_embed sinusoidal_positions cls_token pool_tokens gather_token fourier_features
        sinusoidal_embed
    """,
    "attention": "attention cross_attention joint_attention latent_attention scaled_dot_product",
    "positions": "rope relative_bias",
    "convolution": "conv conv1d conv3d deconv deconv1d deconv3d",
    "pooling": "max_pool avg_pool adaptive_avg_pool adaptive_max_pool global_avg_pool",
    "shape": "flatten reshape squeeze unsqueeze feature_axis permute transpose pad repeat expand roll",
    "joining": "concat stack split chunk mean sum amax amin",
    "slicing": "",
    "regularization": "dropout drop_path jitter mask_spans sample_normal if_training also_run",
    "resampling": """
        upsample resize interpolate crop pixel_shuffle pixel_unshuffle grid_sample coordinate_grid
    """,
    "vision": "patch_embed resblock spatial_attention squeeze_excite",
    "constants": "constant parameter",
    "einstein": "rearrange einsum",
    "recurrent": "lstm gru rnn",
    "state_space": "mamba2 gated_delta_attention",
    "losses": """
        cross_entropy nll_loss mse_loss l1_loss binary_cross_entropy_with_logits kl_div ctc_loss
        balancing_loss smooth_l1_loss huber_loss binary_cross_entropy
    """,
    "tensors": "arange tensor buffer weight",
    "filled": "full zeros ones rand randn rand_like randn_like",
    "notation": "",
    "elementwise": """
        sin cos tan atan rsqrt erf log2 log1p expm1 floor ceil sign pow maximum minimum masked_fill
        asin acos atan2 sinh cosh log10 exp2 round trunc isnan isinf isfinite nan_to_num
    """,
    "reduction": "norm logsumexp prod var std argmax argmin any all cumsum cumprod topk sort argsort",
    "indexing": "gather scatter_add scatter index_add one_hot flip unfold tril triu",
    "fourier": "rfft irfft",
}
#: Those that have operators which are written as notation, such as `a + b`.
WITH_NOTATION = ("arithmetic", "slicing", "notation")
