"""The launches of a mixture of experts.

A decoding step usually takes two: gate and up with their SwiGLU, and then down with the weighted sum.
"""

from collections.abc import Sequence

from torch import Tensor
from triton import next_power_of_2

from longdraft.runtime.backends.cuda import experts as kernels
from longdraft.runtime.backends.cuda import layout
from longdraft.runtime.backends.cuda import routing as routing_kernels
from longdraft.runtime.backends.cuda.experts import Activation, Combination, Stacks
from longdraft.runtime.backends.cuda.launcher import Launcher, warps_for
from longdraft.runtime.backends.cuda.packing import Format
from longdraft.runtime.backends.cuda.products import Inputs, Products, input_type, planes_of
from longdraft.runtime.backends.cuda.tiles import (
    FUSED_HIDDEN,
    PANEL,
    TOKENS,
    Tiles,
    batch_programs,
    expert_segment_columns,
)
from longdraft.runtime.backends.ops import Batch, Experts, Projection, Routing, Source, Weight
from longdraft.runtime.backends.sizes import ceil_div, round_up
from longdraft.runtime.backends.workspace import Workspace


def _segment_length(stack: Weight, used: int) -> int:
    return expert_segment_columns(stack.rows, stack.columns, used)


def _stacks(inputs: Inputs, targets: Sequence[Projection]) -> Stacks:
    weights, products = zip(*targets, strict=True)
    biases = tuple(weight.bias for weight in weights if weight.bias is not None)
    return Stacks(inputs[input_type(weights[0])], weights[0].data[-1], planes_of(weights), biases, products)


class ExpertProducts:
    def __init__(self, launch: Launcher, tiles: Tiles, workspace: Workspace, products: Products) -> None:
        self._launch, self._tiles, self._workspace, self._products = launch, tiles, workspace, products

    def __call__(
        self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool
    ) -> None:
        used = routing.experts.shape[1]
        is_gated = experts.gate is not experts.up
        up = self._target("up", batch, experts.up, used)
        gate = self._target("gate", batch, experts.gate, used) if is_gated else up
        down = self._target("down", batch, experts.down, used)
        inputs = self._inputs(batch, source, experts)
        hidden = self._products.staging_buffers("hidden", batch, used, [experts.down])
        activation = Activation(gate[1], up[1], float(experts.limit), hidden[input_type(experts.down)])
        combination = Combination(down[1], routing.weights, out)
        are_alike = (experts.gate.type, experts.gate.bias is None) == (experts.up.type, experts.up.bias is None)
        first_launches = [[gate, up]] if are_alike else [[gate], [up]]
        if not is_gated:
            first_launches = [[up]]

        if batch.width <= TOKENS:
            is_fused = experts.up.rows <= FUSED_HIDDEN
            for targets in first_launches:
                self._multiply(
                    batch, routing, inputs, targets, used, activation if is_fused else None, experts.activation
                )
            if not is_fused:
                self._activate(batch, activation, experts, used)
            self._multiply(batch, routing, hidden, [down], 1, combination=combination, add=add)
            return

        groups, order = self._workspace.each(layout.sorted_pairs(batch.width, experts.up.count, used))
        arguments = batch.table, routing.experts, groups, order
        self._launch(routing_kernels.group_pairs, (experts.up.count,), *arguments, USED=used, num_warps=1)
        for targets in first_launches:
            self._multiply_sorted(groups, order, inputs, targets, used, used)
        self._activate(batch, activation, experts, used)
        self._multiply_sorted(groups, order, hidden, [down], used, 1)
        grid = ceil_div(batch.width, TOKENS), ceil_div(experts.down.rows, PANEL)
        self._launch(kernels.combine, grid, batch.table, combination, ROWS=experts.down.rows, USED=used, ADD=add)

    def _inputs(self, batch: Batch, source: Source, experts: Experts) -> Inputs:
        weights, staged = [experts.gate, experts.up], self._products.last_inputs
        if experts.follows_router and all(input_type(weight) in staged for weight in weights):
            return staged
        return self._products.stage(batch, source, weights)

    def _stored_segments(self, batch: Batch, stack: Weight, used: int) -> int:
        return layout.stored_segments(batch.width, stack.rows, stack.columns, used)

    def _target(self, name: str, batch: Batch, stack: Weight, used: int) -> Projection:
        return stack, self._workspace.get(layout.expert_products(name, batch.width, stack.rows, stack.columns, used))

    def _options(self, stack: Weight, pairs_per_input: int) -> dict[str, object]:
        return {
            "X_STRIDE": round_up(stack.columns, 32),
            "ROWS": stack.rows,
            "PAIRS_PER_INPUT": pairs_per_input,
            "FORMAT": Format.of(stack.type, stack.columns, self._tiles),
            "num_stages": self._tiles.stages(self._tiles.tuned.step_stages),
        }

    def _multiply(
        self,
        batch: Batch,
        routing: Routing,
        inputs: Inputs,
        targets: list[Projection],
        pairs_per_input: int,
        activation: Activation | None = None,
        kind: str | None = None,
        combination: Combination | None = None,
        add: bool = False,
    ) -> None:
        stack, used = targets[0][0], routing.experts.shape[1]
        panels, segments = ceil_div(stack.rows, PANEL), self._stored_segments(batch, stack, used)
        arrivals = self._workspace.get(layout.expert_arrivals(stack.rows))
        self._launch(
            kernels.matmul_experts,
            (len(targets) * panels * segments, used),
            *(batch.table, routing.experts, _stacks(inputs, targets), stack.columns, _segment_length(stack, used)),
            *(arrivals, activation, combination),
            SEGMENTS=segments,
            USED=used,
            ADD=add,
            ACTIVATION=kind,
            STACKS=1 if activation and activation.gate is activation.up else 2,
            num_warps=self._tiles.step_warps,
            **self._options(stack, pairs_per_input),
        )

    def _multiply_sorted(
        self, groups: Tensor, order: Tensor, inputs: Inputs, targets: list[Projection], used: int, pairs_per_input: int
    ) -> None:
        stack = targets[0][0]
        panels = len(targets) * ceil_div(stack.rows, PANEL)
        self._launch(
            kernels.matmul_experts_prefill,
            (panels, batch_programs(panels, len(order))),
            *(groups, order, _stacks(inputs, targets), stack.columns, _segment_length(stack, used)),
            COUNT=stack.count,
            **self._options(stack, pairs_per_input),
        )

    def _activate(self, batch: Batch, activation: Activation, experts: Experts, used: int) -> None:
        up = experts.up
        sizes = {"ROWS": up.rows, "SEGMENTS": self._stored_segments(batch, up, used), "USED": used}
        warps = warps_for(next_power_of_2(up.rows))
        self._launch(
            kernels.activate,
            (batch.width * used,),
            batch.table,
            activation,
            ACTIVATION=experts.activation,
            num_warps=warps,
            **sizes,
        )
