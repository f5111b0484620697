"""Where PyG's explainers leave their edge mask. Importing this module imports PyG, which takes seconds."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing


class EdgeMask(MessagePassing):
    """Passes no messages. `GNNExplainer` and its kin hand their mask to every `MessagePassing` module of a model."""

    def __init__(self) -> None:
        super().__init__(aggr=None)

    def weights(self) -> Tensor | None:
        """`[E]`, how much each edge counts, or None unless an explainer is at work."""
        if not self.explain or self._edge_mask is None:
            return None
        return self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask

    def propagate(self, *arguments: Any, **named: Any) -> Tensor:
        """For a class without its own, PyG would compile this method and leave the source in a temporary file."""
        raise TypeError("an EdgeMask passes no messages")
