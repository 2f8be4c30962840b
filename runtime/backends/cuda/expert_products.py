"""The launches of a mixture of experts.

A decoding step usually takes two: gate and up with their SwiGLU, and then down with the weighted sum.
Quantized stacks are multiplied as integers, and give the CPU's bits. The others are multiplied as floats.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from triton import next_power_of_2

from longdraft.runtime.backends.cuda import expert_results, layout
from longdraft.runtime.backends.cuda import experts as kernels
from longdraft.runtime.backends.cuda import routing as routing_kernels
from longdraft.runtime.backends.cuda.expert_results import Activation, Combination, Misses
from longdraft.runtime.backends.cuda.experts import Stacks
from longdraft.runtime.backends.cuda.launcher import Launcher, warps_for
from longdraft.runtime.backends.cuda.layout import InputBlock
from longdraft.runtime.backends.cuda.packing import Format
from longdraft.runtime.backends.cuda.panels import PanelFormat
from longdraft.runtime.backends.cuda.products import Inputs, Products, has_panels, input_type, planes_of
from longdraft.runtime.backends.cuda.tiles import (
    FUSED_HIDDEN,
    PANEL,
    PARALLEL_ROWS,
    TOKENS,
    Tiles,
    batch_programs,
)
from longdraft.runtime.backends.ops import Batch, ExpertCall, Weight
from longdraft.runtime.backends.scratch import ExpertSizes
from longdraft.runtime.backends.sizes import ceil_div, round_up
from longdraft.runtime.backends.workspace import Workspace


class Window(NamedTuple):
    """The matrices of the experts whose places in a layer's table start at `first`."""

    matrices: Tensor  # [matrix, byte]
    first: int


class _Target(NamedTuple):
    stack: Weight
    products: Tensor
    segment_columns: int
    segments: int  # that it stores


class _Work(NamedTuple):
    """The buffers of one call."""

    used: int
    inputs: Inputs
    first_launches: list[list[_Target]]  # gate and up, together if they are alike
    down: _Target
    hidden: Inputs
    activation: Activation
    combination: Combination


class ExpertProducts:
    def __init__(self, launch: Launcher, tiles: Tiles, workspace: Workspace, products: Products) -> None:
        self._launch, self._tiles, self._workspace, self._products = launch, tiles, workspace, products

    def __call__(self, batch: Batch, call: ExpertCall) -> None:
        work = self._work(batch, call, self._inputs(batch, call))
        if batch.width <= TOKENS:
            self._multiply_unsorted(batch, call, work, None)
        else:
            self._multiply_sorted(batch, call, work, None, None)
            self._combine(batch, call, work, None)

    def multiply_cached(self, batch: Batch, call: ExpertCall, places: Tensor) -> None:
        """The stacks hold only a cache's slots. The pairs whose experts are elsewhere get no product."""
        work = self._work(batch, call, self._inputs(batch, call))
        if batch.width <= TOKENS:
            self._multiply_unsorted(batch, call, work, places)
        else:
            self._multiply_sorted(batch, call, work, places, None)

    def combine_with_misses(self, batch: Batch, call: ExpertCall, places: Tensor, missed: Tensor) -> None:
        """It follows `multiply_cached`. `missed` has the products of the other pairs."""
        slots = len(call.experts.up.data[0])
        self._combine(batch, call, self._work(batch, call, {}), Misses(call.routing.experts, places, slots, missed))

    def multiply_streamed(
        self, batch: Batch, call: ExpertCall, places: Tensor, windows: Callable[[Weight], Iterable[Window]]
    ) -> None:
        """Between them, a stack's windows hold all of its experts."""
        work = self._work(batch, call, self._inputs(batch, call))
        apart = [[target] for targets in work.first_launches for target in targets]
        self._multiply_sorted(batch, call, work._replace(first_launches=apart), places, windows)
        self._combine(batch, call, work, None)

    def _inputs(self, batch: Batch, call: ExpertCall) -> Inputs:
        weights, staged = [call.experts.gate, call.experts.up], self._products.last_inputs
        if call.experts.follows_router and all(input_type(weight) in staged for weight in weights):
            return staged
        return self._products.stage(batch, call.source, weights)

    def _work(self, batch: Batch, call: ExpertCall, inputs: Inputs) -> _Work:
        experts, used = call.experts, call.routing.experts.shape[1]
        types = experts.gate.type, experts.up.type, experts.down.type
        sizes = ExpertSizes(experts.up.count, used, experts.down.rows, experts.up.rows, *types)

        def target(name: layout.StackName, stack: Weight) -> _Target:
            products = self._workspace.get(layout.expert_products(name, batch.width, sizes))
            return _Target(stack, products, layout.segment_length(name, sizes), len(products) // (batch.width * used))

        up, down = target("up", experts.up), target("down", experts.down)
        if experts.gate is experts.up:
            gate, first_launches = up, [[up]]
        else:
            gate = target("gate", experts.gate)
            are_alike = (experts.gate.type, experts.gate.bias is None) == (experts.up.type, experts.up.bias is None)
            first_launches = [[gate, up]] if are_alike else [[gate], [up]]
        hidden = self._products.hidden_buffer(batch, used, experts.down)
        activation = Activation(gate.products, up.products, float(experts.limit), hidden[input_type(experts.down)])
        combination = Combination(down.products, call.routing.weights, call.out)
        return _Work(used, inputs, first_launches, down, hidden, activation, combination)

    def _multiply_unsorted(self, batch: Batch, call: ExpertCall, work: _Work, places: Tensor | None) -> None:
        experts = call.experts
        is_fused = experts.up.rows <= FUSED_HIDDEN and len(set(map(has_panels, experts.stacks))) == 1

        def multiply(targets: list[_Target], inputs: Inputs, pairs_per_input: int, *then: object) -> None:
            stack, _, length, segments = targets[0]
            options = self._options(stack, pairs_per_input, is_decode=True)
            panels = ceil_div(stack.rows, self._program_rows(stack, is_decode=True))
            arrivals = self._workspace.get(layout.expert_arrivals(stack.rows))
            self._launch(
                kernels.matmul_experts,
                (len(targets) * panels * segments, work.used * (PARALLEL_ROWS if has_panels(stack) else 1)),
                *(batch.table, call.routing.experts, _stacks(inputs, targets), places, len(stack.data[0])),
                *(stack.columns, length, arrivals, *then),
                SEGMENTS=segments,
                USED=work.used,
                ADD=call.add,
                ACTIVATION=experts.activation,
                HIDDEN=_hidden_block(experts.down),
                STACKS=len(experts.stacks) - 1,
                **options,
            )

        for targets in work.first_launches:
            multiply(targets, work.inputs, work.used, work.activation if is_fused else None, None)
        if not is_fused:
            self._activate(batch, call, work, places)
        multiply([work.down], work.hidden, 1, None, work.combination if places is None else None)

    def _multiply_sorted(
        self,
        batch: Batch,
        call: ExpertCall,
        work: _Work,
        places: Tensor | None,
        windows: Callable[[Weight], Iterable[Window]] | None,
    ) -> None:
        count = call.experts.up.count
        groups, order = self._workspace.each(layout.sorted_pairs(batch.width, count, work.used))
        arguments = batch.table, call.routing.experts, groups, order
        self._launch(routing_kernels.group_pairs, (count,), *arguments, USED=work.used, num_warps=1)

        def multiply(targets: list[_Target], inputs: Inputs, pairs_per_input: int) -> None:
            stack, stacks = targets[0].stack, _stacks(inputs, targets)
            panels = len(targets) * ceil_div(stack.rows, self._program_rows(stack, batch.shape.is_decode))
            for window in windows(stack) if windows else [Window(stack.data[0], 0)]:
                self._launch(
                    kernels.matmul_experts_prefill,
                    (panels, batch_programs(panels, len(order))),
                    *(groups, order, stacks._replace(planes=((window.matrices,),)) if windows else stacks),
                    *(places, window.first, len(window.matrices), stack.columns, targets[0].segment_columns),
                    COUNT=count,
                    **self._options(stack, pairs_per_input, batch.shape.is_decode),
                )

        for targets in work.first_launches:
            multiply(targets, work.inputs, work.used)
        self._activate(batch, call, work, None if windows else places)
        multiply([work.down], work.hidden, 1)

    def _program_rows(self, stack: Weight, is_decode: bool) -> int:
        return self._tiles.integer(is_decode).rows if has_panels(stack) else PANEL

    def _options(self, stack: Weight, pairs_per_input: int, is_decode: bool) -> dict[str, object]:
        tiles = self._tiles
        options = {"X_STRIDE": round_up(stack.columns, 32), "ROWS": stack.rows, "PAIRS_PER_INPUT": pairs_per_input}
        if has_panels(stack):
            tile = tiles.integer(is_decode)
            return options | {"FORMAT": PanelFormat.of(stack.type, stack.columns), "TILE": tile, **tile.options}
        return options | {
            "FORMAT": Format.of(stack.type, stack.columns, tiles),
            "TILE": None,
            "num_stages": tiles.stages(tiles.tuned.step_stages),
            "num_warps": tiles.step_warps if is_decode else 4,
        }

    def _activate(self, batch: Batch, call: ExpertCall, work: _Work, places: Tensor | None) -> None:
        up = call.experts.up
        self._launch(
            expert_results.activate,
            (batch.width * work.used,),
            *(batch.table, work.activation, call.routing.experts, places, len(up.data[0])),
            ROWS=up.rows,
            SEGMENTS=work.first_launches[0][0].segments,
            USED=work.used,
            ACTIVATION=call.experts.activation,
            HIDDEN=_hidden_block(call.experts.down),
            num_warps=4 if has_panels(call.experts.down) else warps_for(next_power_of_2(up.rows)),
        )

    def _combine(self, batch: Batch, call: ExpertCall, work: _Work, misses: Misses | None) -> None:
        rows = call.experts.down.rows
        grid, arguments = (ceil_div(batch.width, TOKENS), ceil_div(rows, PANEL)), (work.combination, misses)
        self._launch(expert_results.combine, grid, batch.table, *arguments, ROWS=rows, USED=work.used, ADD=call.add)


def _hidden_block(down: Weight) -> InputBlock | None:
    return InputBlock.of(down.type) if has_panels(down) else None


def _stacks(inputs: Inputs, targets: Sequence[_Target]) -> Stacks:
    weights, products = [each.stack for each in targets], tuple(each.products for each in targets)
    first, biases = weights[0], tuple(weight.bias for weight in weights if weight.bias is not None)
    matrix_bytes = first.data[0].shape[1] if has_panels(first) else 0
    return Stacks(inputs[input_type(first)], first.data[-1], planes_of(weights), matrix_bytes, biases, products)
