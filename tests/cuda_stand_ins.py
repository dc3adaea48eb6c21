"""Stand-ins for what only a GPU has. They show the logic of our CUDA branches, and nothing of CUDA.

The flash operator gets a plain implementation, written from its documentation. A CUDA graph becomes
a list of operators, which likewise runs again on the very same tensors and forgets all Python.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plainloop.models import attention, fast_path, kv_cache, rows, sampler

aten = torch.ops.aten

# --------------------------------------------------------------------------------------------------
# FlashAttention


def each_row(q, k, v, q_starts, k_starts, most_q, most_k, causal, **options):
    """For each row: where its queries and keys are, and its probabilities (H, T, S)."""
    k_lengths = options.get("seqused_k")
    # A side of None or -1 has no limit, and `causal` sets the right one to 0.
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = (most_k if side in (None, -1) else side for side in (left, right))
    right = 0 if causal else right
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (q_starts, k_starts))
    assert k_lengths is None or k_lengths.dtype == torch.int32
    assert all(x.dim() == 3 and x.stride(-1) == 1 and x.dtype == q.dtype for x in (q, k, v))
    k_ends = k_starts[1:] if k_lengths is None else k_starts[:-1] + k_lengths
    for a, b, c, d in zip(q_starts[:-1], q_starts[1:], k_starts[:-1], k_ends, strict=True):
        T, S = int(b - a), int(d - c)
        assert T <= most_q and S <= most_k
        scores = torch.einsum("the,she->hts", q[a:b], repeated(k[c:d], q)) * scale_of(q, options)
        ahead = torch.arange(S) - torch.arange(S - T, S)[:, None]  # the last query has the last key
        scores = scores.masked_fill((ahead > right) | (ahead < -left), -torch.inf)
        yield slice(a, b), slice(c, d), scores.softmax(dim=-1)


def scale_of(q, options):
    return options.get("scale") or q.size(2) ** -0.5


def repeated(x, q):
    return x.repeat_interleave(q.size(1) // x.size(1), dim=1)


def flash_forward(q, k, v, q_at, k_at, most_q, most_k, dropout, causal, debug, **options):
    assert dropout == 0
    y = torch.full_like(q, torch.nan)
    for queries, keys, p in each_row(q, k, v, q_at, k_at, most_q, most_k, causal, **options):
        y[queries] = torch.einsum("hts,she->the", p, repeated(v[keys], q))
    return y, torch.zeros(q.size(1), len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def flash_backward(
    dy, q, k, v, y, _, q_at, k_at, most_q, most_k, dropout, causal, *rest, **options
):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    by_key_head = (k.size(1), -1)
    for queries, keys, p in each_row(q, k, v, q_at, k_at, most_q, most_k, causal, **options):
        dp = torch.einsum("the,she->hts", dy[queries], repeated(v[keys], q))
        ds = p * (dp - (p * dp).sum(dim=-1, keepdim=True)) * scale_of(q, options)
        dq[queries] = torch.einsum("hts,she->the", ds, repeated(k[keys], q))
        dk[keys] = torch.einsum("hts,the->she", ds, q[queries]).unflatten(1, by_key_head).sum(2)
        dv[keys] = torch.einsum("hts,the->she", p, dy[queries]).unflatten(1, by_key_head).sum(2)
    return dq, dk, dv


@contextlib.contextmanager
def flash_on_a_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


# --------------------------------------------------------------------------------------------------
# CUDA graphs


class Launches(TorchDispatchMode):
    """Notes each operator with its tensors. It refuses those that a graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        asks = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op in (aten.index.Tensor, aten.index_put_.default):  # only a mask needs counting
            asks = any(index is not None and index.dtype == torch.bool for index in args[1])
        if asks or op is aten.lift_fresh.default:
            raise RuntimeError(f"called a synchronizing CUDA operation: {op}")
        result = op(*args, **kwargs)
        if not op.is_view:
            self.launched.append((op, args, kwargs, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.launched:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def forbidding_syncs():
    asked = RuntimeError("called a synchronizing CUDA operation: tolist")
    with Launches() as graph, mock.patch.object(torch.Tensor, "tolist", side_effect=asked):
        yield graph


def traced(step):
    """As `fast_path.record`. Here recording runs the step, so it waits for the first replay."""
    graphs = []

    def replay():
        if graphs:
            return graphs[0].replay()
        with forbidding_syncs() as graph:
            step()
        graphs.append(graph)

    return replay


@contextlib.contextmanager
def as_on_a_gpu(record=traced, flash=True, modules=(rows, kv_cache)):
    """Yields a mock that has seen each call of `record`."""

    def has_flash(q, variant=attention.PLAIN):
        return flash and not variant.changes_scores

    recorder = mock.Mock(side_effect=record)
    with contextlib.ExitStack() as stack:
        for patch in [
            flash_on_a_cpu(),
            mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True), create=True),
            mock.patch.object(torch.Tensor, "is_cpu", property(lambda _: False), create=True),
            mock.patch.multiple(fast_path, record=recorder, forbidding_syncs=forbidding_syncs),
            mock.patch.object(sampler, "TOKENS_PER_LOOK", 3),
            fast_path.using(compiles=False, records=True),
            *[mock.patch.object(module, "has_flash", has_flash) for module in modules],
        ]:
            stack.enter_context(patch)
        yield recorder
