import dataclasses

import numpy as np
import pytest
from native_support import TARGETS, Native, module_of, native, tensor, weights

from tensorkiln import ops
from tensorkiln.backends.cpu.lower import lower
from tensorkiln.backends.cpu.options import Options
from tensorkiln.ir import Value

LOWEST = float(np.finfo(np.float32).min)


def attention(fill=-np.inf, nan_to_zero=False):
    def build(b, *operands):
        return b.emit(ops.attention, *operands, scale=0.3, fill=fill, nan_to_zero=nan_to_zero)

    return build


def heads(depth=16, value_depth=16):
    return tensor(2, "q", depth), tensor(2, "k", depth), tensor(2, "k", value_depth)


@pytest.mark.parametrize(("depth", "value_depth"), [(64, 64), (7, 13), (1, 1)])
def test_any_number_of_queries_and_keys(target, depth, value_depth):
    program = native(attention(), *heads(depth, value_depth), target=target, threads=2)
    assert set(program.kinds) == {"attention"}
    for q, k in [(1, 1), (1, 50), (3, 200), (4, 5), (37, 97), (301, 211), (5, 0), (1, 0), (0, 3)]:
        program.check(q=q, k=k)


def test_panels_of_fewer_than_four_queries():
    cortex_m = dataclasses.replace(TARGETS["neon"], vector_bytes=4, registers=12)
    program = native(attention(), *heads(), target=cortex_m)
    for q in (5, 512, 513):
        program.check(q=q, k=7)


@pytest.mark.parametrize("nan_to_zero", [False, True])
@pytest.mark.parametrize("penalty", [-1e4, LOWEST, -np.inf])
def test_added_masks_keep_the_answer_of_a_fully_masked_row(target, penalty, nan_to_zero):
    program = native(
        attention(nan_to_zero=nan_to_zero), *heads(), tensor(1, "q", "k"), target=target
    )
    for q, k in [(2, 9), (130, 130), (20, 250)]:
        *tensors, _ = program.inputs(q=q, k=k)
        mask = np.where(np.tri(q, k, dtype=bool), 0, penalty).astype(np.float32)
        # A penalty of 1e4 leaves only three decimals of each score.
        tolerance = 2e-3 if penalty == -1e4 else 2e-5
        program.check(*tensors, mask[None])
        program.check(*tensors, mask[None, :, ::-1])
        mask[1] = penalty
        program.check(*tensors, mask[None], tolerance=tolerance)


@pytest.mark.parametrize("fill", [-1e9, LOWEST, -np.inf])
def test_bool_masks_over_keys_after_a_bias(target, fill):
    masks = tensor(2, "q", "k"), tensor(2, 1, "k", dtype=bool)
    program = native(attention(fill), *heads(), *masks, target=target)
    for q, k in [(1, 12), (19, 120)]:
        *tensors, keep = program.inputs(q=q, k=k)
        keep[0], keep[1, 0, 5:] = False, False
        program.check(*tensors, keep)


def test_a_cluster_reads_no_further_than_its_masks_were_padded():
    def build(b, x, mask):
        return attention()(b, x, x, x, b.transpose(b.reshape(mask, (1, x.shape[0])), (1, 0)))

    # The module has "n" as a batch, which is usually one. A cluster of it may see a length.
    module = module_of(build, tensor("n", 8), tensor("n"))
    lower(module, Options(TARGETS["avx512"]))
    module.body.params.append(Value(tensor(1, "n")))
    Native(module, "avx512", lowered=False).check(n=5)


def test_nan_in_a_query_stays_in_its_row(target):
    program = native(attention(), *heads(), target=target)
    for q in (2, 40):
        tensors = program.inputs(q=q, k=30)
        tensors[0][1, 1, 3] = np.nan
        program.check(*tensors)


def test_heads_are_split_and_joined_without_copies(target):
    def build(b, packed):
        length = packed.shape[0]
        parts = b.transpose(b.reshape(packed, (length, 3, 4, 8)), (1, 2, 0, 3))
        q, k, v = (b.squeeze(b.slice_axis(parts, 0, i, 1), [0]) for i in range(3))
        return b.reshape(b.swap_axes(attention()(b, q, k, v), 0, 1), (length, 32))

    program = native(build, tensor("n", 96), target=target).check(n=21).check(n=2)
    assert set(program.kinds) == {"attention"}


def test_groups_of_queries_share_keys(target):
    types = tensor(2, 3, 9, 8), tensor(2, 1, 14, 8), tensor(2, 1, 14, 8)
    native(attention(), *types, target=target).check()


@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_one_query_needs_no_projection_of_the_tokens(nan_to_zero):
    def build(b, q, tokens, mask):
        both = b.add(b.matmul(tokens, b.mul(weights(b, 20, 24), 0.3)), weights(b, 24))
        parts = (b.slice_axis(both, 2, first, 12) for first in (0, 12))
        k, v = (b.swap_axes(b.reshape(part, (*part.shape[:2], 3, 4)), 1, 2) for part in parts)
        return attention(nan_to_zero=nan_to_zero)(b, q, k, v, mask)

    program = native(build, tensor(2, 3, 1, 4), tensor(2, "n", 20), tensor(2, 1, 1, "n"))
    products = [op for op in program.lowered.body.ops if op.kind is ops.matmul]
    assert [op.result.shape[2] for op in products] == [1, 1]
    for n in (0, 1, 45):
        q, tokens, mask = program.inputs(n=n)
        program.check(q, tokens, mask)
        for penalty in (LOWEST, -np.inf):
            mask[0] = penalty
            program.check(q, tokens, mask)
