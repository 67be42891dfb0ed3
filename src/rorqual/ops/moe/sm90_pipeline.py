"""What the warps of Hopper's MoE matmul share: the tiling, and two rings of shared memory.

One ring carries work items from the scheduler to all other warps. The other carries each item's operands from the
loaders to the consumers, in stages of a few k-steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from rorqual.ops.common.barriers import allocate_mbarriers
from rorqual.ops.common.launch import next_power_of_2

BLOCK_ROWS = gl.constexpr(64)  # One wgmma takes this many rows of weights.
SWIZZLED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 8))
_PLAIN_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@dataclass(frozen=True)
class Tiling:
    """How the kernel divides its work. None of this affects the order of a sum."""

    # A tile of assignments is padded to one of these ascending sizes. They are multiples of the first, and the last
    # has at most two subtiles.
    tile_sizes: tuple[int, ...]
    num_consumers: int  # The kernel has code for 2, 3 and 4.
    blocks_per_consumer: int  # Each block is BLOCK_ROWS rows of weights.
    k_steps_per_stage: int
    num_stages: int
    consumer_registers: int
    loader_registers: int  # The loaders and the scheduler share one warpgroup.
    # TMA copies activations that are sorted by expert. That frees the ALUs, but the first projection must sort them.
    uses_tma_for_x: bool = False
    items_in_flight: int = 2  # These are the entries of the ring of work items.
    items_per_draw: int = 1  # The scheduler takes this many consecutive items of a tile at a time.

    @property
    def item_blocks(self) -> int:
        return self.num_consumers * self.blocks_per_consumer

    @property
    def item_rows(self) -> int:
        """The rows of weights in one work item."""
        return self.item_blocks * int(BLOCK_ROWS.value)

    @property
    def padded_item_rows(self) -> int:
        return next_power_of_2(self.item_rows)

    @property
    def x_loader_warps(self) -> int:
        return 1 if self.uses_tma_for_x else 2

    @property
    def mean_registers(self) -> int:
        """The registers with which each thread starts. The warpgroups then redistribute them."""
        return (self.num_consumers * self.consumer_registers + self.loader_registers) // (self.num_consumers + 1)

    @property
    def max_tile_size(self) -> int:
        return self.tile_sizes[-1]

    @property
    def padded_tile_size(self) -> int:
        return next_power_of_2(self.max_tile_size)


class WorkItem(NamedTuple):
    """One tile of assignments, and the rows of weights that multiply it."""

    slot: gl.tensor  # This is the expert's index in the stacked weights.
    first_block: gl.tensor  # The rows start at this block of BLOCK_ROWS.
    start: gl.tensor  # This is the tile's offset in `sorted_ids`.
    size: gl.tensor  # The tile has this many assignments. It is 0 after a program's last item.


class ItemRing(NamedTuple):
    """The ring of work items. Every field has an entry for each item in flight."""

    fields: WorkItem  # Each field is [num_entries, 1] int32.
    assignment_ids: gl.shared_memory_descriptor  # [num_entries, padded_tile_size] int32, and -1 beyond the tile
    x_rows: gl.shared_memory_descriptor  # The same, for the assignments' rows of the activations

    # The loaders copy these for the epilogue. They arrive with the item's first stage.
    x_scales: gl.shared_memory_descriptor  # [num_entries, padded_tile_size] float32
    row_max_exponents: gl.shared_memory_descriptor  # [num_entries, padded_item_rows] uint8

    found_mbarriers: gl.shared_memory_descriptor  # The scheduler has written `fields`.
    listed_mbarriers: gl.shared_memory_descriptor  # It has written `assignment_ids` and `x_rows` too.
    done_mbarriers: gl.shared_memory_descriptor  # All consumers have stored the item's results.


class Pipeline(NamedTuple):
    """The ring of operands. It has a buffer for each k-step of each stage."""

    x: gl.tuple  # [num_buffers, subtile size, 128] float8_e4m3fn, for each subtile of the largest tile
    packed: gl.shared_memory_descriptor  # [num_buffers * item_blocks, 32, 128] uint8, with two FP4 rows in each line
    shifts: gl.shared_memory_descriptor  # [num_buffers, padded_item_rows] int32, their scales
    full_mbarriers: gl.shared_memory_descriptor
    empty_mbarriers: gl.shared_memory_descriptor


@gluon.constexpr_function
def count_subtiles(tile_size: int) -> int:
    """Gluon's shapes are powers of two, so a tile is split into "subtiles": one for each set bit, largest first."""
    return tile_size.bit_count()


@gluon.constexpr_function
def subtile_size(tile_size: int, subtile: int) -> int:
    bits = [1 << bit for bit in reversed(range(tile_size.bit_length())) if tile_size >> bit & 1]
    return bits[subtile]


@gluon.constexpr_function
def subtile_start(tile_size: int, subtile: int) -> int:
    return sum(subtile_size(tile_size, earlier) for earlier in range(subtile))


@gluon.jit
def allocate_item_ring(TILING: gl.constexpr) -> ItemRing:
    NUM_ENTRIES: gl.constexpr = TILING.items_in_flight
    return ItemRing(
        fields=WorkItem(
            slot=gl.allocate_shared_memory(gl.int32, [NUM_ENTRIES, 1], _PLAIN_LAYOUT),
            first_block=gl.allocate_shared_memory(gl.int32, [NUM_ENTRIES, 1], _PLAIN_LAYOUT),
            start=gl.allocate_shared_memory(gl.int32, [NUM_ENTRIES, 1], _PLAIN_LAYOUT),
            size=gl.allocate_shared_memory(gl.int32, [NUM_ENTRIES, 1], _PLAIN_LAYOUT),
        ),
        assignment_ids=gl.allocate_shared_memory(gl.int32, [NUM_ENTRIES, TILING.padded_tile_size], _PLAIN_LAYOUT),
        x_rows=gl.allocate_shared_memory(gl.int32, [NUM_ENTRIES, TILING.padded_tile_size], _PLAIN_LAYOUT),
        x_scales=gl.allocate_shared_memory(gl.float32, [NUM_ENTRIES, TILING.padded_tile_size], _PLAIN_LAYOUT),
        row_max_exponents=gl.allocate_shared_memory(gl.uint8, [NUM_ENTRIES, TILING.padded_item_rows], _PLAIN_LAYOUT),
        found_mbarriers=allocate_mbarriers(NUM_ENTRIES, num_arrivals=1),
        listed_mbarriers=allocate_mbarriers(NUM_ENTRIES, num_arrivals=1),
        done_mbarriers=allocate_mbarriers(NUM_ENTRIES, num_arrivals=TILING.num_consumers),
    )


@gluon.jit
def allocate_pipeline(TILING: gl.constexpr) -> Pipeline:
    NUM_STAGES: gl.constexpr = TILING.num_stages
    NUM_BUFFERS: gl.constexpr = NUM_STAGES * TILING.k_steps_per_stage
    MAX_SIZE: gl.constexpr = TILING.max_tile_size
    # Each thread of the loaders arrives when its copies are done, and a loader that uses TMA also announces its bytes.
    NUM_LOADER_THREADS: gl.constexpr = 32 * (1 + TILING.x_loader_warps)
    NUM_TMA_LOADERS: gl.constexpr = 2 if TILING.uses_tma_for_x else 1

    x: gl.tuple = ()
    for subtile in gl.static_range(count_subtiles(MAX_SIZE)):
        x += (
            gl.allocate_shared_memory(
                gl.float8e4nv, [NUM_BUFFERS, subtile_size(MAX_SIZE, subtile), 128], SWIZZLED_LAYOUT
            ),
        )
    return Pipeline(
        x=x,
        packed=gl.allocate_shared_memory(gl.uint8, [NUM_BUFFERS * TILING.item_blocks, 32, 128], SWIZZLED_LAYOUT),
        shifts=gl.allocate_shared_memory(gl.int32, [NUM_BUFFERS, TILING.padded_item_rows], _PLAIN_LAYOUT),
        full_mbarriers=allocate_mbarriers(NUM_STAGES, num_arrivals=NUM_LOADER_THREADS + NUM_TMA_LOADERS),
        empty_mbarriers=allocate_mbarriers(NUM_STAGES, num_arrivals=TILING.num_consumers),
    )


@gluon.jit
def wait_for_turn(mbarriers: gl.shared_memory_descriptor, count: gl.tensor, IS_WRITER: gl.constexpr) -> gl.tensor:
    """Returns the entry for a ring's use number `count`, once the other side has arrived on its mbarrier.

    A reader waits for the writer's arrival for this use, and a writer for the readers' arrivals for the use before.
    """
    NUM_ENTRIES: gl.constexpr = mbarriers.shape[0]
    num_wraps = (count.to(gl.uint32) // NUM_ENTRIES).to(gl.int32)  # An unsigned division takes fewer instructions.
    entry = count - num_wraps * NUM_ENTRIES
    mbarrier.wait(mbarriers.index(entry), (num_wraps & 1) ^ (1 if IS_WRITER else 0))
    return entry


@gluon.jit
def load_field(field: gl.shared_memory_descriptor, entry: gl.tensor) -> gl.tensor:
    """Loads one of the `fields` of an item in the ring, as a scalar."""
    return gl.sum(field.index(entry).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def slice_x(
    pipeline: Pipeline, buffer: gl.tensor, START: gl.constexpr, SIZE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Returns the [SIZE, 128] activations of a tile's assignments from START on. They must lie in one subtile."""
    FIRST_SIZE: gl.constexpr = pipeline.x[0].shape[1]
    if START < FIRST_SIZE:
        return pipeline.x[0].index(buffer).slice(START, SIZE)
    else:
        return pipeline.x[1].index(buffer).slice(START - FIRST_SIZE, SIZE)
