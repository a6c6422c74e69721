"""The built-in operators whose names no plugin can take.

This list never grows: a plugin may have had any other name first, so later built-in operators give way.
"""

_NAMES = """
    abs adaln_zero adaptive_avg_pool adaptive_norm add amax amin attention avg_pool batch_norm broadcast_add
    broadcast_mul cast chunk clamp cls_token concat constant conv conv1d conv3d coordinate_grid crop
    cross_attention deconv deconv1d deconv3d detach drop_path dropout dy_tanh einsum elu embedding exp
    feature_axis feature_scale feed_forward flatten fourier_features gated_delta_attention gather_token
    geglu gelu global_avg_pool grid_sample grn group_norm gru hardsigmoid hardswish hopfield identity
    instance_norm joint_attention l2_norm latent_attention layer_norm leaky_relu learned_scale linear log
    log_softmax lstm mamba2 matmul max_pool mean mish moe mul pad parameter patch_embed permute
    pixel_shuffle pixel_unshuffle pool_tokens pos_embed prelu quick_gelu rearrange reglu relative_bias relu
    relu6 repeat resblock reshape resize rms_norm rnn roll rope sample_normal scale scaled_dot_product
    sigmoid silu sinusoidal_embed sinusoidal_positions snake softmax softplus spatial_attention split
    squeeze squeeze_excite stack sub sum swiglu tanh transformer_block transpose unsqueeze upsample where
"""
_RESERVED = frozenset(_NAMES.split())


def is_open_to_plugins(name: str) -> bool:
    """Notations, such as `-tensor`, are not."""
    return name.isidentifier() and name not in _RESERVED
