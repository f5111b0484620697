"""The description of a ragged batch that every op shares."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from g2n2_ext.native import C, addresses, are_ordinary, hold_their_values
from g2n2_ext.offsets import MAX_NODES, as_integers, build_indices, check_limits, find_totals, sizes_in, sizes_of_mask
from g2n2_ext.torch_internals import assert_async, change_count, never_compiled, register_container

_TENSOR_NAMES = ("ptr", "pair_ptr", "batch", "diagonal", "source")
# The constructor's arguments as a registered op declares them.
FIELDS_SCHEMA = (*[f"Tensor {name}" for name in _TENSOR_NAMES], "SymInt max_size", "bool padded")

Device = torch.device | str | int | None


class PairLayout:
    """Where each graph lies in node features `[N, D]` and pair features `[P, C]`.

    Pair features hold graph after graph, each n×n block row-major. Build a layout once per batch with `from_sizes`,
    `from_batch`, `from_ptr` or `from_mask`, or once for all batches with `with_capacity`.

    Attributes:
        ptr: `[B + 1]`, the first node of each graph.
        pair_ptr: `[B + 1]`, the first row of each graph.
        batch: `[N]`, the graph of each node.
        diagonal: `[N]`, the row of the pair (i, i).
        source: `[P]` int32, the node i of each row (i, j).
        max_size: no graph has more nodes.
        padded: whether spare nodes and rows may follow the real ones, which end at `ptr[-1]` and `pair_ptr[-1]`.
            Their entries in `batch`, `diagonal` and `source` are valid indices and mean nothing.
        stamp: the state of the fields when they were last known to be right. A refill renews it.
    """

    stamp: tuple | None = None
    _dense_rows: Tensor | None = None

    def __init__(
        self,
        ptr: Tensor,
        pair_ptr: Tensor,
        batch: Tensor,
        diagonal: Tensor,
        source: Tensor,
        max_size: int,
        padded: bool,
    ) -> None:
        self.ptr, self.pair_ptr, self.batch, self.diagonal, self.source = ptr, pair_ptr, batch, diagonal, source
        self.max_size, self.padded = max_size, padded
        self._renew_stamp()

    def __reduce__(self) -> tuple:
        check_layout(self)
        return type(self), self.fields()

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.ptr, self.pair_ptr, self.batch, self.diagonal, self.source

    def _is_as_stamped(self, stamp: tuple) -> bool:
        """False once a field has been replaced, or changed by an in-place op."""
        ptr, pair_ptr, batch, diagonal, source, max_size, padded, changes = stamp
        return (
            (self.ptr is ptr and self.pair_ptr is pair_ptr and self.batch is batch and self.diagonal is diagonal)
            and (self.source is source and self.max_size == max_size and self.padded == padded)
            and change_count(ptr, pair_ptr, batch, diagonal, source) == changes
        )

    def _renew_stamp(self) -> None:
        """Check all that needs no values. The stand-ins of a compiler or transform get no stamp."""
        if torch.compiler.is_compiling() or not hold_their_values(self._tensors()):
            return
        ptr, pair_ptr, batch, diagonal, source = tensors = self._tensors()
        if not (
            ptr.dtype == pair_ptr.dtype == batch.dtype == diagonal.dtype == torch.int64
            and source.dtype == torch.int32
            and all(
                [tensor.dim() == 1 and tensor.is_contiguous() and tensor.device == ptr.device for tensor in tensors]
            )
            and ptr.shape[0] == pair_ptr.shape[0] > 0
            and batch.shape[0] == diagonal.shape[0]
            and 0 <= self.max_size <= MAX_NODES
        ):
            raise ValueError("the layout's fields have the wrong shapes, dtypes or devices; build it with from_sizes")
        self.stamp = *self.fields(), change_count(*tensors)

    def _verify(self) -> None:
        """Check the values too, which waits for the device."""
        sizes = self.sizes.cpu()
        nodes, pairs = int(sizes.sum()), int(sizes.square().sum())
        fits = nodes <= self.num_nodes and pairs <= self.num_pairs
        fills = self.padded or (nodes, pairs) == (self.num_nodes, self.num_pairs)
        if fits and fills and torch.equal(sizes, sizes.clamp(0, self.max_size)):
            expected = build_indices(sizes, self.num_nodes, self.num_pairs, self.padded)
            if all([torch.equal(right, found.cpu()) for right, found in zip(expected, self._tensors(), strict=True)]):
                self._dense_rows = None
                return self._renew_stamp()
        raise ValueError("the layout's tensors were changed, and no longer describe a batch; build a new layout")

    def fields(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, bool]:
        """The constructor's arguments, which is how a layout passes through a registered op."""
        return *self._tensors(), self.max_size, self.padded

    @classmethod
    def from_sizes(cls, sizes: Sequence[int] | Tensor, device: Device = None) -> Self:
        """From each graph's node count. The device defaults to that of `sizes`."""
        _refuse_tracing()
        if not isinstance(sizes, Tensor):
            sizes = torch.tensor(sizes) if len(sizes) else torch.zeros(0, dtype=torch.long)
        host = as_integers("sizes", sizes).cpu().contiguous()
        nodes, pairs, max_size = find_totals(host)
        device = sizes.device if device is None else device
        return cls(*build_indices(host.to(device), nodes, pairs, padded=False), max_size, False)

    @classmethod
    def from_ptr(cls, ptr: Sequence[int] | Tensor) -> Self:
        """From PyG's `ptr`, `[B + 1]`."""
        ptr = as_integers("ptr", torch.as_tensor(ptr))
        host = ptr.cpu()
        sizes = host.diff()
        if not len(host) or host[0] != 0 or (sizes < 0).any():
            raise ValueError("ptr must start at 0 and never decrease")
        return cls.from_sizes(sizes, ptr.device)

    @classmethod
    def from_batch(cls, batch: Tensor, num_graphs: int | None = None) -> Self:
        """From PyG's `batch`, `[N]`. Give `num_graphs` if the last graphs may be empty."""
        if torch.compiler.is_compiling():
            ptr, pair_ptr, graph, diagonal, source, largest = torch.ops.g2n2_ext.layout_from_batch(batch, num_graphs)
            return cls(ptr, pair_ptr, graph, diagonal, source, largest.shape[0], False)
        _refuse_tracing()
        return cls.from_sizes(sizes_in(batch, num_graphs), batch.device)

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self:
        """From a padded batch's mask of nodes `[B, n]` or of pairs `[B, n, n]`, which is true or 1 where they are real.

        Each graph's real nodes must come before its padding, as in PyG's `to_dense_batch`.
        """
        _refuse_tracing()
        return cls.from_sizes(sizes_of_mask(mask))

    @classmethod
    def with_capacity(cls, graphs: int, nodes: int, pairs: int, max_size: int, device: Device = None) -> Self:
        """An empty layout of fixed shapes, for `refill_`, so that one CUDA graph serves batches of any sizes."""
        if min(graphs, nodes, pairs, max_size) < 1:
            raise ValueError("graphs, nodes, pairs and max_size must each be at least 1")
        check_limits(pairs, max_size)
        sizes = torch.zeros(graphs, dtype=torch.long, device=device)
        return cls(*build_indices(sizes, nodes, pairs, padded=True), max_size, True)

    def refill_(self, sizes: Sequence[int] | Tensor, check: bool = True) -> Self:
        """Describe a new batch in place. Spare graphs are empty.

        With `check=False` and `sizes` on the device nothing waits for it, and graphs that do not fit become empty.
        """
        if not self.padded:
            raise ValueError("only a layout from PairLayout.with_capacity can be refilled")
        sizes = as_integers("sizes", torch.as_tensor(sizes, dtype=None if len(sizes) else torch.long))
        needed = (len(sizes), *(find_totals(sizes.cpu()) if check else ()))
        capacity = {"graphs": self.num_graphs, "nodes": self.num_nodes, "pairs": self.num_pairs}
        for need, (name, room) in zip(needed, (capacity | {"max_size": self.max_size}).items(), strict=False):
            if need > room:
                raise ValueError(f"sizes needs {name}={need}, but the layout's capacity is {room}")
        sizes = torch.nn.functional.pad(sizes.to(self.device), (0, self.num_graphs - len(sizes)))
        sizes = sizes * (sizes == sizes.clamp(0, self.max_size))
        sizes = sizes * ((sizes.cumsum(0) <= self.num_nodes) & (sizes.square().cumsum(0) <= self.num_pairs))
        for old, new in zip(self._tensors(), build_indices(sizes, self.num_nodes, self.num_pairs, True), strict=True):
            old.copy_(new)
        self._renew_stamp()
        return self

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        check_layout(self)
        with torch.inference_mode(False):
            ptr, pair_ptr, batch, diagonal, source = (t.to(device, non_blocking=non_blocking) for t in self._tensors())
        return type(self)(ptr, pair_ptr, batch, diagonal, source, self.max_size, self.padded)

    @property
    def device(self) -> torch.device:
        return self.ptr.device

    @property
    def num_graphs(self) -> int:
        return self.ptr.shape[0] - 1

    @property
    def num_nodes(self) -> int:
        return self.batch.shape[0]

    @property
    def num_pairs(self) -> int:
        return self.source.shape[0]

    @property
    def sizes(self) -> Tensor:
        """`[B]`, each graph's node count."""
        return self.ptr[1:] - self.ptr[:-1]

    def __repr__(self) -> str:
        return (
            f"PairLayout(graphs={self.num_graphs}, nodes={self.num_nodes}, pairs={self.num_pairs}, "
            f"max_size={self.max_size}, padded={self.padded}, device={self.device})"
        )

    def mask_nodes(self, x: Tensor) -> Tensor:
        """`[N, ...]` with the spare nodes of a fixed-capacity layout set to zero."""
        return _zero_from(x, self.ptr[-1]) if self.padded else x

    def mask_pairs(self, pairs: Tensor) -> Tensor:
        """`[P, ...]` with the spare rows of a fixed-capacity layout set to zero."""
        return _zero_from(pairs, self.pair_ptr[-1]) if self.padded else pairs

    def pair_nodes(self) -> Tensor:
        """`[2, P]`, the nodes i and j of each row. Spare rows give node 0."""
        check_layout(self)
        source = self.source.long()
        target = torch.arange(self.num_pairs, device=self.device) - (self.diagonal[source] - source)
        return torch.stack([self.mask_pairs(source), self.mask_pairs(target)])

    def edge_rows(self, edge_index: Tensor, check: bool = True) -> Tensor:
        """`[E]`, the row of each edge u → v. With `check=False` a bad edge gives some row that exists."""
        check_layout(self)
        edge_index = as_integers("edge_index", edge_index, dims=2)
        if edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, E], not {list(edge_index.shape)}")
        if edge_index.device != self.device:
            raise ValueError(f"edge_index is on {edge_index.device}, but the layout is on {self.device}")
        if self.num_nodes == 0 and edge_index.shape[1]:
            raise ValueError("edge_index has edges, but the layout has no nodes")
        if self.ptr.is_cpu and not self.padded and are_ordinary((edge_index, self.ptr)):
            edges, rows = edge_index.contiguous(), edge_index.new_empty(edge_index.shape[1])
            at = addresses(torch.int64, edges, self.batch, self.diagonal, rows)
            if C.edge_rows(at[0], rows.shape[0], at[1], at[2], self.num_nodes, at[3]):
                return rows
        source, target = edge_index
        u, v = source.clamp(0, self.num_nodes - 1), target.clamp(0, self.num_nodes - 1)
        if check:
            outside = (u != source) | (v != target) | (torch.maximum(u, v) >= self.ptr[-1])
            bad = outside | (self.batch[u] != self.batch[v])
            if torch.compiler.is_compiling():
                assert_async(~bad.any(), "edge_index has an edge out of range or between two graphs")
            elif bad.any():
                edge = int(bad.nonzero()[0])
                cause = f"is outside the {int(self.ptr[-1])} nodes" if outside[edge] else "joins two graphs"
                raise ValueError(f"edge_index: edge {edge} ({int(source[edge])} → {int(target[edge])}) {cause}")
        return (self.diagonal[u] + (v - u)).clamp(0, self.num_pairs - 1)

    def dense_rows(self) -> Tensor:
        """`[P]`, each row's place in a flattened `[B, max_size, max_size]`. Spare rows give places that exist."""
        check_layout(self)
        keep = self.ptr.is_cpu and not self.padded and are_ordinary((self.ptr,))  # a GPU may be capturing a graph
        if keep and self._dense_rows is not None:
            return self._dense_rows
        with torch.inference_mode(False):
            local = torch.arange(self.num_nodes, device=self.device) - self.ptr[self.batch]
            shift = (self.batch * self.max_size + local) * self.max_size + local - self.diagonal
            places = self.mask_pairs(
                shift.index_select(0, self.source) + torch.arange(self.num_pairs, device=self.device)
            )
        if keep:
            self._dense_rows = places
        return places

    def to_dense(self, pairs: Tensor, *, channels_last: bool = False, size: int | None = None) -> Tensor:
        """`[P, C]` to `[B, C, n, n]`, or to `[B, n, n, C]` with `channels_last`, padded with zeros.

        n is `size`, by default `max_size`.
        """
        self.check_pairs("pairs", pairs)
        graphs, largest, channels = self.num_graphs, self.max_size, pairs.shape[1]
        if size is not None and size < largest:
            raise ValueError(f"size must be at least the layout's max_size, {largest}, not {size}")
        if self.padded or self.num_pairs != graphs * largest * largest:
            zeros, places = pairs.new_zeros(graphs * largest * largest, channels), self.dense_rows()
            pairs = (
                zeros.index_add_(0, places, self.mask_pairs(pairs))
                if self.padded
                else zeros.index_copy_(0, places, pairs)
            )
        dense = pairs.reshape(graphs, largest, largest, channels)
        if size is not None and size > largest:
            dense = torch.nn.functional.pad(dense, (0, 0, 0, size - largest, 0, size - largest))
        return dense if channels_last else dense.permute(0, 3, 1, 2)

    def from_dense(self, dense: Tensor, *, channels_last: bool | None = None) -> Tensor:
        """`[B, C, n, n]`, or `[B, n, n, C]` with `channels_last`, to `[P, C]`. Padding is not read, and n ≥ max_size.

        Where C equals n, the shape does not show a mistake, so `channels_last` must then be given.
        """
        graphs, size, shape = self.num_graphs, self.max_size, list(dense.shape)
        if channels_last is None and len(shape) == 4 and shape[1] == shape[2] == shape[3] > 1:
            raise ValueError(
                f"the channel axis of dense, {shape}, is ambiguous: "
                "pass channels_last=True for [B, n, n, C], or channels_last=False for [B, C, n, n]"
            )
        if len(shape) == 4 and not channels_last:
            dense = dense.permute(0, 2, 3, 1)
        if len(shape) != 4 or shape[0] != graphs or not dense.shape[1] == dense.shape[2] >= size:
            form = "n, n, C" if channels_last else "C, n, n"
            hint = "" if channels_last else "; for [B, n, n, C], pass channels_last=True"
            raise ValueError(f"dense must have shape [{graphs}, {form}] with n ≥ {size}, not {shape}{hint}")
        if dense.device != self.device:
            raise ValueError(f"dense is on {dense.device}, but the layout is on {self.device}")
        if dense.shape[1] > size:
            dense = dense[:, :size, :size]
        rows = dense.reshape(graphs * size * size, dense.shape[3])
        if self.padded or self.num_pairs != graphs * size * size:
            rows = self.mask_pairs(rows.index_select(0, self.dense_rows()))
        return rows

    def check_graphs(self, name: str, values: Tensor) -> None:
        """Raise unless `values` is `[B, D]` on this layout's device."""
        self._check_rows(name, values, self.num_graphs, "graph", None)

    def check_nodes(self, name: str, x: Tensor, channels: int | None = None) -> None:
        """Raise unless `x` is `[N, D]` on this layout's device."""
        self._check_rows(name, x, self.batch.shape[0], "node", channels)

    def check_pairs(self, name: str, pairs: Tensor, channels: int | None = None) -> None:
        """Raise unless `pairs` is `[P, C]` on this layout's device."""
        self._check_rows(name, pairs, self.source.shape[0], "pair", channels)

    def _check_rows(self, name: str, tensor: Tensor, rows: int, unit: str, channels: int | None) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        shape = tensor.shape
        if len(shape) != 2 or shape[0] != rows:
            raise ValueError(
                f"{name} must have shape [{rows}, channels], a row per {unit} of the layout, not {list(tensor.shape)}"
            )
        if channels is not None and shape[1] != channels:
            raise ValueError(f"{name} must have {channels} channels, not {tensor.shape[1]}")
        if tensor.device != self.ptr.device:
            raise ValueError(f"{name} is on {tensor.device}, but the layout is on {self.device}")


register_container(PairLayout, (*_TENSOR_NAMES, "max_size"), ("padded",))
torch.serialization.add_safe_globals([PairLayout])  # an exported program is saved with its example inputs


def check_layout(layout: PairLayout) -> None:
    """Raise unless kernels may trust `layout`. If its tensors were changed in place, this reads their values."""
    if not isinstance(layout, PairLayout):
        raise TypeError(f"layout must be a PairLayout, not {type(layout).__name__}")
    if torch.compiler.is_compiling():
        return
    _refuse_tracing()
    if layout.stamp is None:
        layout._renew_stamp()
    elif not layout._is_as_stamped(layout.stamp):
        layout._verify()


def _refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace would fix the sizes of one batch in the model; use torch.export instead")


@never_compiled
def _fields_from_batch(batch: Tensor, num_graphs: int | None) -> tuple[Tensor, ...]:
    layout = PairLayout.from_sizes(sizes_in(batch, num_graphs), batch.device)
    return *layout._tensors(), batch.new_empty(layout.max_size, 0)


def _fake_fields(batch: Tensor, num_graphs: int | None) -> tuple[Tensor, ...]:
    ends, pairs, max_size = (torch.library.get_ctx().new_dynamic_size(min=least) for least in (1, 0, 0))
    counts = ends, ends, batch.shape[0], batch.shape[0]
    indices = [batch.new_empty(count, dtype=torch.long) for count in counts]
    return *indices, batch.new_empty(pairs, dtype=torch.int32), batch.new_empty(max_size, 0)


# A layout's shapes depend on the values in `batch`, which torch.compile can follow only through an op.
_LIBRARY = torch.library.Library("g2n2_ext", "FRAGMENT")
_LIBRARY.define(
    f"layout_from_batch(Tensor batch, SymInt? num_graphs) -> ({', '.join(['Tensor'] * 6)})",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_LIBRARY.impl("layout_from_batch", _fields_from_batch, "CompositeExplicitAutograd")
torch.library.register_fake("g2n2_ext::layout_from_batch", _fake_fields, lib=_LIBRARY)


def _zero_from(rows: Tensor, count: Tensor) -> Tensor:
    spare = torch.arange(rows.shape[0], device=rows.device) >= count
    return rows.masked_fill(spare.view(-1, *[1] * (rows.dim() - 1)), 0)
