import pytest
import torch
import torch.nn.functional as F

import netdsl


@pytest.mark.parametrize("axes", [(3, 4, 6, 5), (3, 2, 4, 6, 5)])
def test_scaled_dot_product_keeps_the_axes_after_the_batch(axes):
    shape = ", ".join(map(str, ("B", *axes)))
    network = netdsl.loads(f"input q: [{shape}]\noutput: [{shape}]\nscaled_dot_product(q, q, q)")
    q = torch.randn(2, *axes)
    torch.testing.assert_close(network.build()(q), F.scaled_dot_product_attention(q, q, q))
