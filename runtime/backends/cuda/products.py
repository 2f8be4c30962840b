"""The launches that make up a dense matrix product."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import next_power_of_2

from longdraft.runtime.backends.cuda import integer_matmul, layout, matmul, staging
from longdraft.runtime.backends.cuda.launcher import Launcher, norm_of, strided, warps_for
from longdraft.runtime.backends.cuda.layout import InputBlock
from longdraft.runtime.backends.cuda.matmul import Matrices
from longdraft.runtime.backends.cuda.packing import Format, Formats
from longdraft.runtime.backends.cuda.panels import PanelFormat
from longdraft.runtime.backends.cuda.staging import InputBlocks, Staged
from longdraft.runtime.backends.cuda.tiles import MAX_WEIGHTS_PER_LAUNCH, PANEL, TOKENS, Tiles, segment_columns
from longdraft.runtime.backends.ops import Batch, Glu, Norm, Normed, Plain, Projection, SigmoidGated, Source, Weight
from longdraft.runtime.backends.sizes import ceil_div, round_up
from longdraft.runtime.backends.workspace import Workspace

InputType = torch.dtype | InputBlock
Inputs = dict[InputType, Staged | Tensor]  # one source, in each type that its weights read


def has_panels(weight: Weight) -> bool:
    """Whether the weight has the CPU's layout. Its data is then its panels and its grid, and otherwise its planes."""
    return len(weight.data) == 2


def input_type(weight: Weight) -> InputType:
    if has_panels(weight):
        return InputBlock.of(weight.type)
    return torch.float32 if weight.type == "F32" else torch.float16


def _panels(weight: Weight) -> int:
    return weight.count * ceil_div(weight.rows, PANEL)


def _segments(weight: Weight) -> int:
    return ceil_div(weight.columns, segment_columns(_panels(weight), weight.columns))


class Products:
    def __init__(self, launch: Launcher, tiles: Tiles, workspace: Workspace) -> None:
        self._launch, self._tiles, self._workspace = launch, tiles, workspace
        self.last_inputs: Inputs = {}  # of the last `linear`

    def hidden_buffer(self, batch: Batch, used: int, down: Weight) -> Inputs:
        buffers = self._workspace.each(layout.hidden_input(batch.width, used, down.columns, down.type))
        return {input_type(down): buffers[0] if has_panels(down) else Staged(*buffers)}

    def _staging_buffers(self, batch: Batch, per_token: int, weights: Sequence[Weight]) -> Inputs:
        inputs: Inputs = {}
        for weight in weights:
            buffers = self._workspace.each(layout.linear_input(batch.width, per_token, weight.columns, weight.type))
            inputs[input_type(weight)] = buffers[-1] if has_panels(weight) else Staged(*buffers[:2])
            for name in weight.expert_types:
                buffers = self._workspace.each(layout.linear_input(batch.width, 1, weight.columns, name))
                inputs[InputBlock.of(name)] = buffers[-1]
        return inputs

    def stage(self, batch: Batch, source: Source, weights: Sequence[Weight], per_token: int = 1) -> Inputs:
        count, columns = batch.width * per_token, source.x.shape[1]
        inputs = self._staging_buffers(batch, per_token, weights)
        floats = tuple(each for each in inputs.values() if isinstance(each, Staged))
        blocks = tuple(each for each in inputs if isinstance(each, InputBlock))
        norm, gate, limit, share = None, None, math.inf, None
        if isinstance(source, Normed):
            norm = Norm(source.scale, source.eps)
        elif isinstance(source, Glu):
            norm, gate, limit, share = source.head_norm, source.gate, source.limit, source.share
        elif isinstance(source, SigmoidGated):
            gate = source.gate
        stride, head = round_up(columns, 32), len(norm.scale) if norm else columns
        heads = 1 if head == columns else next_power_of_2(ceil_div(stride, head))
        features = next_power_of_2(stride if heads == 1 else head)
        self._launch(
            staging.stage,
            (count,),
            *(batch.table, *strided(source.x), *norm_of(norm), *strided(gate), float(limit), *strided(share)),
            *(floats, tuple(inputs[block] for block in blocks), columns),
            BLOCKS=InputBlocks(blocks),
            STRIDE=stride,
            ACTIVATION=source.activation if isinstance(source, Glu) else None,
            PER_TOKEN=per_token,
            HEAD=head,
            HEADS=heads,
            FEATURES=features,
            num_warps=warps_for(heads * features),
        )
        return inputs

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool) -> None:
        self.last_inputs = self.stage(batch, source, [weight for weight, _ in targets])
        for first in range(0, len(targets), MAX_WEIGHTS_PER_LAUNCH):
            self._multiply(batch, self.last_inputs, targets[first : first + MAX_WEIGHTS_PER_LAUNCH], add)

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        inputs = self.stage(batch, Plain(x.view(-1, stack.columns)), [stack], stack.count)
        self._multiply(batch, inputs, [(stack, out)], add=False)

    def _multiply(self, batch: Batch, inputs: Inputs, targets: Sequence[Projection], add: bool) -> None:
        by_type: dict[tuple[str, bool], list[Projection]] = {}
        for weight, out in targets:
            if has_panels(weight):
                by_type.setdefault((weight.type, weight.bias is None), []).append((weight, out))
        for group in by_type.values():
            self._multiply_integers(batch, inputs, group, add)
        if floats := [(weight, out) for weight, out in targets if not has_panels(weight)]:
            self._multiply_floats(batch, inputs, floats, add)

    def _multiply_integers(self, batch: Batch, inputs: Inputs, targets: Sequence[Projection], add: bool) -> None:
        tile, first = self._tiles.integer(batch.shape.is_decode), targets[0][0]
        row_tiles = sum(weight.count * ceil_div(weight.rows, tile.rows) for weight, _ in targets)
        self._launch(
            integer_matmul.matmul_integer,
            (ceil_div(batch.width, tile.tokens), row_tiles),
            *(batch.table, _matrices(inputs, targets)),
            GROUPS=first.count,
            ADD=add,
            FORMAT=PanelFormat.of(first.type, first.columns),
            TILE=tile,
            **tile.options,
        )

    def _multiply_floats(self, batch: Batch, inputs: Inputs, targets: Sequence[Projection], add: bool) -> None:
        """A decoding step makes one launch for all the targets. Prefill makes one for each format."""
        tiles, first = self._tiles, targets[0][0]
        alike: dict[tuple[Format, bool], list[Projection]] = {}
        for weight, out in targets:
            alike.setdefault((Format.of(weight.type, weight.columns, tiles), weight.bias is None), []).append(
                (weight, out)
            )
        options = {"X_STRIDE": round_up(first.columns, 32), "GROUPS": first.count, "ADD": add}
        if not batch.shape.is_decode:
            for (kind, _), group in alike.items():
                batches = tiles.batches(kind.name)
                self._launch(
                    matmul.matmul_prefill,
                    (ceil_div(batch.width, batches * TOKENS), sum(_panels(weight) for weight, _ in group)),
                    *(batch.table, _matrices(inputs, group), first.columns),
                    BATCHES=batches,
                    FORMAT=kind,
                    num_stages=tiles.stages(tiles.tuned.prompt_stages),
                    **options,
                )
            return
        parts, arrivals = self._workspace.each(layout.split_k(batch.width))
        self._launch(
            matmul.matmul,
            (sum(_panels(weight) * _segments(weight) for weight, _ in targets),),
            *(batch.table, tuple(_matrices(inputs, group) for group in alike.values()), first.columns, parts, arrivals),
            WIDTH=round_up(batch.width, TOKENS),
            SEGMENTS=max(_segments(weight) for weight, _ in targets),
            FORMATS=Formats(tuple(kind for kind, _ in alike)),
            num_stages=tiles.stages(tiles.tuned.step_stages),
            num_warps=tiles.step_warps,
            **options,
        )


def planes_of(weights: Sequence[Weight]) -> tuple[tuple[Tensor, ...], ...]:
    """For each plane, its tensor in each weight. A weight's data is its planes, and then its type's codebook."""
    return tuple(zip(*(weight.data[:-1] for weight in weights), strict=True))


def _matrices(inputs: Inputs, targets: Sequence[Projection]) -> Matrices:
    weights, outs = zip(*targets, strict=True)
    return Matrices(
        x=inputs[input_type(weights[0])],
        codebook=weights[0].data[-1],
        planes=planes_of(weights),
        biases=tuple(weight.bias for weight in weights if weight.bias is not None),
        outs=outs,
        out_strides=tuple(out.stride(0) for out in outs),
        rows=tuple(weight.rows for weight in weights),
        segment_columns=tuple(segment_columns(_panels(weight), weight.columns) for weight in weights),
    )
