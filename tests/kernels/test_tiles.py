"""The Triton kernels in the tiles of other cards than an H100, and attention's cursor."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from kernel_backends import Backend, latent_cache
from test_attention_kernel import SHAPES, Scene

from batchgen_kernels import reference

pytest.importorskip("triton")
from batchgen_kernels import gpu
from batchgen_kernels.gpu import attention, moe, tiles

INTERPRETED = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on meeting NaN and infinity


@pytest.fixture(params=[pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where the kernels run, in the tiles of a T4."""
    torch.manual_seed(0)
    card = tiles.GpuProperties(1, 65_536, 75)
    for module in attention, moe:
        monkeypatch.setattr(module, "gpu_properties", lambda device: card)
    return request.param


@pytest.mark.parametrize(
    ("shape", "dtype", "window", "softcap"),
    [
        ((9, 3, 64, 16), torch.float16, 0, 0.0),
        ((32, 1, 72, 5), torch.float32, 0, 0.0),  # the last slice of a head is not full
        ((2, 1, 256, 16), torch.float32, 20, 1.5),
        ((2, 2, 6, 1), torch.float32, 0, 0.0),  # a head that needs no slicing
    ],
)
def test_attention_without_tensor_cores(device, shape, dtype, window, softcap):
    scene = Scene(Backend(gpu, device, dtype), shape, [(9, 9), (70, 3), (1, 1), (64, 1)])
    assert scene.check(scene.own_launches(), window, softcap).isfinite().all()


def test_latent_attention_without_tensor_cores(device):
    scene = Scene(Backend(gpu, device, torch.float32), (3, 1, 40 + 6, 4), [(9, 9), (20, 1)])
    scene.cache = latent_cache(scene.cache.keys, 40)
    assert scene.check(scene.own_launches()).isfinite().all()


def test_shared_keys_and_a_key_of_nan_without_tensor_cores(device):
    scene = Scene(Backend(gpu, device, torch.float32), SHAPES[0], [(50, 1), (57, 1)], shared_blocks=3)
    scene.cache.keys[scene.slots(1, 52)], scene.cache.values[scene.slots(1, 52)] = torch.nan, 0
    shared = scene.launch([(0, 2, 0, 0, 48, False, True)], wide=True)
    result = scene.check([shared, *scene.own_launches(48, continues=True)])
    assert result[0].isfinite().all()
    assert result[1].isnan().all()


@pytest.mark.parametrize("seqs", [1, 3, 4, 5, 9])
def test_a_launch_leaves_its_cursor_ready_for_the_next(device, seqs):
    """The narrow launch has four programs, and fewer, as many or more items. The wide launch is empty."""
    backend = Backend(gpu, device, torch.float32)
    scene = Scene(backend, (2, 1, 16, 4), [(3 + seq, 1) for seq in range(seqs)])
    queries, cache, batch, *others = scene.arguments(scene.own_launches(), 0, 0.0)
    there = backend.copy((cache, batch, *others))
    for layer in queries, -queries:
        backend.assert_close(
            gpu.attend(backend.copy(layer), *there), reference.attend(layer, cache, batch, *others)
        )
        assert [launch.cursor.item() for launch in there[1].launches] == [0, 0]


@pytest.mark.parametrize("smallest", [False, True])
def test_experts_without_tensor_cores(device, smallest, monkeypatch):
    """The grid must follow the tile, also when that has lost columns in order to fit."""
    if smallest:
        monkeypatch.setattr(tiles.Tile, "and_smaller", lambda tile: [replace(tile, columns=16, stages=1)])
    backend = Backend(gpu, device, torch.float32)
    x, up, down = (
        backend.randn(70, 40),
        backend.randn(3, 48, 40, scale=0.2),
        backend.randn(3, 40, 24, scale=0.2),
    )
    shares, chosen = (torch.rand(70, 3) + torch.tensor([1, 0, 0])).topk(2)  # the first expert has two tiles
    found = gpu.experts(*backend.copy((up, down)), "silu")(*backend.copy((x, chosen, shares)))
    backend.assert_close(found, reference.experts(up, down, "silu")(x, chosen, shares))


def test_a_kernel_steps_down_to_the_first_tile_that_fits_or_says_that_none_does():
    from triton import OutOfResources

    class Kernel:
        fn, arg_names = None, ()

        def warmup(self, grid, COLUMNS, num_stages, **_):
            return SimpleNamespace(metadata=SimpleNamespace(shared=COLUMNS * num_stages))

        def __getitem__(self, grid):
            return lambda **options: launched.append((*grid, options["num_stages"]))

    launched = []
    for memory in 192, 191, 64, 63, 16:
        tiles.launch_fitted(
            Kernel(), tiles.GpuProperties(1, memory, 90), tiles.WIDE, lambda tile: tile.columns
        )
    assert launched == [(64, 3), (64, 2), (64, 1), (32, 1), (16, 1)]
    with pytest.raises(OutOfResources):
        tiles.launch_fitted(Kernel(), tiles.GpuProperties(1, 15, 90), tiles.WIDE, lambda tile: 1)
