from dataclasses import dataclass

import pytest
import torch
from kernel_backends import Backend, batch_of, ints, latent_cache, unwritten_cache
from torch.nn import functional

from batchgen_kernels import cpu, reference
from batchgen_kernels.interface import Launch

NONE = -1
SHAPES = [(9, 3, 64, 16), (32, 1, 80, 5), (2, 2, 6, 1), (4, 2, 128, 32)]  # heads, KV heads, dim, block size


@dataclass
class Scene:
    """Sequences whose keys lie in scattered blocks. Every other slot of the cache holds NaN."""

    backend: Backend
    shape: tuple[int, int, int, int]
    seqs: list[tuple[int, int]]  # each one's length, and how many of its last tokens are in the step
    shared_blocks: int = 0
    sinks: torch.Tensor | None = None

    def __post_init__(self):
        self.heads, kv_heads, self.dim, self.block_size = self.shape
        width = -(-max(length for length, _ in self.seqs) // self.block_size)
        self.tables = (torch.randperm(len(self.seqs) * width) + 1).view(-1, width)
        self.tables[:, : self.shared_blocks] = self.tables[0, : self.shared_blocks].clone()
        self.cache = unwritten_cache(
            self.tables.numel() + 1, kv_heads, self.block_size, self.dim, self.backend.dtype
        )
        for seq, (length, _) in enumerate(self.seqs):
            for plane in self.cache:
                plane[self.slots(seq, torch.arange(length))] = self.backend.randn(length, kv_heads, self.dim)
        self.positions = [at for length, count in self.seqs for at in range(length - count, length)]
        self.owners = [seq for seq, (_, count) in enumerate(self.seqs) for _ in range(count)]
        qkv = self.backend.randn(len(self.positions), self.heads + 2 * kv_heads, self.dim, scale=2)
        self.queries = qkv[:, : self.heads]
        self.config = self.backend.kernels.span_shape(self.heads // kv_heads)

    def slots(self, seq, positions):
        return self.tables[seq, positions // self.block_size], slice(None), positions % self.block_size

    def launch(self, runs, wide):
        """Each run is (query, count, table, start, end, continues, goes on)."""
        most = self.config.wide if wide else self.config.narrow
        spans = [
            [
                at,
                min(most, query + count - at),
                table,
                start,
                end,
                at if old else NONE,
                at if more else NONE,
                0,
            ]
            for query, count, table, start, end, old, more in runs
            for at in range(query, query + count, most)
        ]
        stale = [[0, 1, 0, 0, 1, NONE, NONE, 0]]  # past the count: running it would change token 0
        return Launch(ints(spans + stale), ints([len(spans)]), wide, most)

    def own_launches(self, start=0, continues=False):
        runs = [
            (self.owners.index(seq), count, seq, start, length, continues, False)
            for seq, (length, count) in enumerate(self.seqs)
        ]
        return [self.launch([run for run in runs if (run[1] > 1) == wide], wide) for wide in (True, False)]

    def arguments(self, launches, window, softcap):
        batch = batch_of(self.positions, (), self.tables.tolist(), launches, self.heads, self.dim)
        return self.queries, self.cache, batch, self.dim**-0.5, window, softcap, self.sinks

    def check(self, launches, window=0, softcap=0.0):
        """The kernel, on these launches, against the reference with one span for each sequence."""
        actual = self.backend.run("attend", *self.arguments(launches, window, softcap))
        expected = reference.attend(*self.arguments(self.own_launches(), window, softcap))
        self.backend.assert_close(actual, expected)
        return actual


@pytest.mark.parametrize("shape", SHAPES)
def test_prompts_chunks_and_single_tokens(backend, shape):
    scene = Scene(backend, shape, [(37, 37), (70, 3), (1, 1), (64, 1), (97, 1), (2, 2)])
    assert scene.check(scene.own_launches()).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("group", "dim"), [(1, 64), (5, 64), (7, 64), (8, 64), (3, 96), (2, 256), (100, 64)])
def test_a_cpu_cuts_any_group_of_heads_into_tiles(group, dim, dtype):
    torch.manual_seed(0)
    seqs = [(140, 140), (70, 3), (1, 1), (64, 1), (97, 1), (50, 2), (33, 7)]
    scene = Scene(Backend(cpu, "cpu", dtype), (2 * group, 2, dim, 16), seqs)
    for window in (0, 40):
        assert scene.check(scene.own_launches(), window).isfinite().all()


@pytest.mark.parametrize("shape", SHAPES)
def test_so_many_spans_that_a_cpu_takes_several_in_a_task(shape, monkeypatch):
    """Some are empty, and the last task is not full."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    seqs = [(3 + seq * 7 % 75, 3 if seq % 9 == 0 else 1) for seq in range(227)]
    scene = Scene(Backend(cpu, "cpu", torch.float32), shape, seqs)
    runs = [
        (scene.owners.index(seq), count, seq, 0, 2 * (seq % 2), False, True)
        for seq, (_, count) in enumerate(seqs)
    ]
    rests = [(*run[:3], run[4], length, True, False) for run, (length, _) in zip(runs, seqs, strict=True)]
    assert scene.check([scene.launch(runs, wide=True), scene.launch(rests, wide=True)]).isfinite().all()


@pytest.mark.parametrize(("window", "softcap"), [(1, 0.0), (20, 0.0), (0, 1.5), (33, 30.0)])
def test_window_and_softcap(backend, window, softcap):
    scene = Scene(backend, SHAPES[0], [(45, 45), (90, 5), (80, 1), (7, 1)])
    scene.check(scene.own_launches(), window, softcap)


@pytest.mark.parametrize(("shape", "window"), [(SHAPES[0], 0), (SHAPES[1], 0), (SHAPES[0], 12)])
def test_spans_chained_over_shared_keys(backend, shape, window):
    """With the window, some sequences see nothing in the first span, and some nothing in the first two."""
    blocks = -(-48 // shape[3])
    middle, end = shape[3] * (blocks - 1), shape[3] * blocks
    scene = Scene(backend, shape, [(end + own, 1) for own in (1, 2, 9, 30, 41)], shared_blocks=blocks)
    shared = [
        scene.launch([(0, 5, 0, 0, middle, False, True)], wide=True),
        scene.launch([(0, 5, 2, middle, end, True, True)], wide=True),
    ]
    assert scene.check(shared + scene.own_launches(end, continues=True), window).isfinite().all()


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.interpreted_in_float16
def test_keys_split_off_a_block_boundary(backend, wide):
    """The first queries come before all keys of the last span, and the middle span is empty."""
    scene = Scene(backend, SHAPES[0], [(30, 12)])
    runs = [(0, 12, 0, 0, 23, False, True), (0, 12, 0, 23, 23, True, True), (0, 12, 0, 23, 30, True, False)]
    scene.check([scene.launch([run], wide) for run in runs])


@pytest.mark.parametrize(("heads", "rank", "rotated"), [(40, 512, 64), (3, 20, 6)])
def test_latent_attention(backend, heads, rank, rotated):
    """The large shape takes several tiles of rows on a GPU. One key is marked as not finite."""
    scene = Scene(backend, (heads, 1, rank + rotated, 4), [(20, 1), (23, 1), (19, 3)], shared_blocks=4)
    scene.cache = latent_cache(scene.cache.keys, rank)
    scene.cache.keys[scene.slots(2, 17)] = torch.tensor([0] * rank + [torch.nan] * rotated).to(backend.dtype)
    shared = scene.launch([(0, 5, 0, 0, 16, False, True)], wide=True)
    result = scene.check([shared, *scene.own_launches(16, continues=True)])
    assert result.shape[1] == heads * rank
    assert result.isnan().any(1).tolist() == [False, False, False, True, True]


def test_spans_that_were_cut_for_a_layer_with_a_smaller_group(backend):
    scene = Scene(backend, (8, 2, 16, 4), [(45, 45), (30, 3), (9, 1)])
    scene.config = scene.config._replace(wide=40)
    assert scene.check(scene.own_launches()).isfinite().all()


def test_partial_results_may_move_to_other_rows(backend):
    scene = Scene(backend, SHAPES[0], [(40, 1), (50, 1)])
    first = Launch(ints([[0, 1, 0, 0, 9, NONE, 1, 0], [1, 1, 1, 0, 33, NONE, 0, 0]]), ints([2]), wide=False)
    second = Launch(
        ints([[0, 1, 0, 9, 40, 1, NONE, 0], [1, 1, 1, 33, 50, 0, NONE, 0]]), ints([2]), wide=False
    )
    scene.check([first, second])


@pytest.mark.parametrize(("window", "spoiled"), [(0, False), (25, False), (0, True)])
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_pieces_of_the_keys_are_merged(backend, shape, window, spoiled):
    """With the window, the first piece holds no key that is seen."""
    scene = Scene(backend, shape, [(90, 1), (20, 4)])
    if spoiled:
        scene.cache.keys[scene.slots(0, 40)], scene.cache.values[scene.slots(0, 40)] = torch.nan, 0
    pieces = [[0, 1, 0, start, start + 30, NONE, 2 + start // 30, 0] for start in (0, 30, 60)]
    merge = Launch(ints([[0, 1, 0, 90, 90, 2, NONE, 2]]), ints([1]), wide=False)
    result = scene.check([Launch(ints(pieces), ints([3]), wide=True), scene.own_launches()[0], merge], window)
    assert result[0].isnan().all() == spoiled


@pytest.mark.parametrize("window", [0, 12])
def test_a_sink_counts_once_over_shared_keys_and_pieces(backend, window):
    """Token 0 merges pieces, and the next two share keys. The first sink takes nothing, and the last all."""
    sinks = torch.tensor([-300.0, *range(7), 300])
    scene = Scene(backend, SHAPES[0], [(90, 1), (33, 1), (60, 1), (20, 4)], shared_blocks=2, sinks=sinks)
    first = [[0, 1, 0, start, start + 30, NONE, 3 + start // 30, 0] for start in (0, 30, 60)]
    first += [[1, 2, 1, 0, 32, NONE, 1, 0]]
    last = [[0, 1, 0, 90, 90, 3, NONE, 2], [1, 1, 1, 32, 33, 1, NONE, 0], [2, 1, 2, 32, 60, 2, NONE, 0]]
    prompt = scene.own_launches()[0]
    launches = [Launch(ints(first), ints([4]), wide=True), prompt, Launch(ints(last), ints([3]), wide=False)]
    sizes = scene.check(launches, window).float().view(7, 9, -1).abs().amax(2)
    assert (sizes[:, 0] > 0.1).all()
    assert (sizes[:, -1] < 1e-20).all()


@pytest.mark.interpreted_in_float16
def test_a_key_of_nan_spoils_only_the_queries_that_see_it(backend):
    scene = Scene(backend, SHAPES[0], [(20, 20), (40, 1), (40, 1)])
    for seq, position in ((0, 11), (2, 35)):
        block, _, offset = scene.slots(seq, position)
        scene.cache.keys[block, 1, offset], scene.cache.values[block, 1, offset] = torch.nan, 0
    spoiled = scene.check(scene.own_launches()).view(22, 3, -1).isnan().any(2)
    assert spoiled[:, 1].tolist() == [False] * 11 + [True] * 9 + [False, True]
    assert not spoiled[:, [0, 2]].any()


def test_nan_survives_in_a_partial_result(backend):
    scene = Scene(backend, SHAPES[0], [(40, 1)])
    scene.cache.keys[scene.slots(0, 0)], scene.cache.values[scene.slots(0, 0)] = torch.nan, 0
    launches = [scene.launch([(0, 1, 0, 0, 1, False, True)], wide=True), *scene.own_launches(1, True)]
    assert scene.check(launches).isnan().all()


def test_scores_far_apart_do_not_overflow(backend):
    scene = Scene(backend, SHAPES[0], [(70, 1), (40, 4)])
    scene.queries.round_()  # so that the large products cancel exactly, in whatever order they are summed
    for seq, position in ((0, 50), (1, 3)):
        scene.cache.keys[scene.slots(seq, position)] = 200
    assert scene.check(scene.own_launches()).isfinite().all()


@pytest.mark.parametrize("window", [0, 9])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_is_scaled_dot_product_attention(shape, window):
    torch.manual_seed(0)
    scene = Scene(Backend(reference, "cpu", torch.float32), shape, [(37, 37), (70, 3), (50, 1)])
    actual = reference.attend(*scene.arguments(scene.own_launches(), window, 0.0))
    for seq, (length, count) in enumerate(scene.seqs):
        rows = slice(scene.owners.index(seq), scene.owners.index(seq) + count)
        keys, values = (
            plane[scene.slots(seq, torch.arange(length))].transpose(0, 1) for plane in scene.cache
        )
        seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))[-count:]
        expected = functional.scaled_dot_product_attention(
            scene.queries[rows].transpose(0, 1), keys, values, seen, enable_gqa=True
        )
        torch.testing.assert_close(actual[rows], expected.transpose(0, 1).flatten(1))
