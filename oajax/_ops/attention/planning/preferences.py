"""The algorithms of attention's passes, fastest first, each with the cases in which a later one is faster."""

import dataclasses

from oajax._ops.attention.planning import hopper, tiles
from oajax._ops.attention.planning.derivatives import HopperDerivatives, PortableDerivatives
from oajax._ops.attention.planning.hopper_backward import HopperFusedBackward, HopperWideBackward
from oajax._ops.attention.planning.hopper_forward import HopperForward, usual_pipeline
from oajax._ops.attention.planning.portable_backward import FusedBackward, OneTileBackward, TwoKernelBackward
from oajax._ops.attention.planning.portable_forward import PortableForward
from oajax._ops.attention.planning.problem import BackwardAlgorithm, ForwardAlgorithm, Problem
from oajax._ops.attention.planning.two_pass import TwoPassForward
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS
from oajax._runtime import HOPPER, ceil_div
from oajax._runtime.algorithm import Preferences, choose

FEW_KEYS = 256


def _few_keys(problem: Problem) -> str | None:
    reason = f"it needs more than {WARPGROUP_ROWS} keys, got S = {problem.keys}"
    return reason if problem.keys <= WARPGROUP_ROWS else None


def _few_queries(problem: Problem) -> str | None:
    reason = f"its derivatives need more than {WARPGROUP_ROWS} queries, got T = {problem.queries}"
    return reason if problem.queries <= WARPGROUP_ROWS else None


def _small_call(problem: Problem) -> str | None:
    return "the portable kernels end sooner on so small a call" if problem.is_small else None


def _many_tiny_heads(problem: Problem) -> str | None:
    """A tile of Hopper's takes some microseconds, however few keys it has."""
    is_tiny = problem.rows <= 16 and problem.widest_dim <= ATOM_COLUMNS and not problem.page_size
    are_many = problem.global_key_heads_in_batch >= 2 * problem.tuning.resident_warps
    return "a warp for each key head is faster with so many narrow heads" if is_tiny and are_many else None


def _unaligned_stream(problem: Problem) -> str | None:
    """Few rows take as long as their copies do, and TMA is slow where a key ends inside a sector of 32 bytes."""
    is_unaligned = problem.dim % 16 != 0 and problem.widest_dim < ATOM_COLUMNS and not problem.page_size
    warps = problem.global_key_heads_in_batch * ceil_div(problem.rows, 16)
    is_stream = problem.rows <= WARPGROUP_ROWS and warps * problem.keys_in_reach >= problem.tuning.long_stream_keys
    return f"its copies are slow on so many keys of {problem.dim} channels" if is_unaligned and is_stream else None


def _narrow_heads_with_a_bias(problem: Problem) -> str | None:
    """Hopper's kernel pads them to twice their width."""
    is_such = problem.inputs.bias is not None and problem.widest_dim <= ATOM_COLUMNS // 2
    return "with a bias, the portable kernel is faster on heads of up to 32 channels" if is_such else None


def _many_or_short_sequences(problem: Problem) -> str | None:
    tuning = problem.tuning
    is_such = problem.global_key_heads_in_batch > tuning.two_pass_heads or problem.keys_in_reach < tuning.two_pass_keys
    return "one block for each head is as fast" if is_such else None


def _few_key_tiles(problem: Problem) -> str | None:
    return "sending dq through memory costs more than two GEMMs" if problem.keys <= FEW_KEYS else None


FORWARD: Preferences[ForwardAlgorithm] = {
    TwoPassForward: [_many_or_short_sequences],
    HopperForward: [_few_keys, _small_call, _many_tiny_heads, _unaligned_stream, _narrow_heads_with_a_bias],
    PortableForward: [],
}
BACKWARD: Preferences[BackwardAlgorithm] = {
    HopperFusedBackward: [_few_keys, _few_queries, _small_call],
    HopperWideBackward: [_few_keys, _few_queries, _small_call],
    OneTileBackward: [],
    FusedBackward: [_few_key_tiles],
    TwoKernelBackward: [],
}
NARROWED_BACKWARD: Preferences[BackwardAlgorithm] = {HopperFusedBackward: [], HopperWideBackward: [], FusedBackward: []}
DERIVATIVES: Preferences[PortableDerivatives] = {
    HopperDerivatives: [_few_keys, _few_queries],
    PortableDerivatives: [],
}


def plan_forward(problem: Problem) -> None:
    preferences = FORWARD
    if problem.plan.is_invariant:
        # Two kernels give a row the same bits if neither splits its keys, and both take them in steps of the same size.
        # The shift then rises at the same keys, every sum has the same order, and `mma.sync` and `wgmma` round alike.
        problem = dataclasses.replace(problem, fixed_step=_invariant_step(problem))
        # At Hopper's step the portable kernel is slow, and loses the cases that it wins outside the context.
        preferences = {**FORWARD, HopperForward: [_few_keys]}
    choose(problem.plan, problem, preferences).emit(problem)


def _invariant_step(problem: Problem) -> int:
    """It follows the dtype, the head dims and the architecture, and never a length."""
    if problem.plan.architecture.obstacle_to(HOPPER) or hopper.unsupported(problem):
        return tiles.forward_step(problem)
    return usual_pipeline(problem).keys
