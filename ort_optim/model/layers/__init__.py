"""The layers that stay whole in a training graph: each is one node, with one backward function.

`recognition/` finds them, and `autodiff/derivatives/layers.py` has their gradients. In the end,
`expanded` leaves a node to our kernel of the same name if the host has that, and else puts its
body of standard operators in its place. All are float32 by then.
"""

from ort_optim.model.layers import activations, attention, norms, products
from ort_optim.model.layers.table import expanded, is_layer, record

__all__ = ["activations", "attention", "expanded", "is_layer", "norms", "products", "record"]
