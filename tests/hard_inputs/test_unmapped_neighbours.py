"""Tensors with unmapped memory on one side. TMA can fault on a box that it clips entirely."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.caches import check_cached, filled_cache, paged
from tests.support.oracle import check_dense, check_packed

pytestmark = pytest.mark.gpu

_PAGE = 2 << 20
_RESERVED = 9 * _PAGE


@pytest.fixture(params=["start", "end"])
def fenced(request):
    """Copies a tensor to the start or the end of a page of GPU memory that has no mapped neighbours."""
    driver, pages = pytest.importorskip("cuda.bindings.driver"), []

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS
        return results[0] if results else None

    def place(tensor):
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = access.location.id = tensor.device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        reserved = int(call(driver.cuMemAddressReserve, _RESERVED, _PAGE, 0, 0))
        address, memory = reserved + 4 * _PAGE, call(driver.cuMemCreate, _PAGE, kind, 0)
        call(driver.cuMemMap, address, _PAGE, 0, memory, 0)
        call(driver.cuMemSetAccess, address, _PAGE, [access], 1)
        pages.append((reserved, address, memory))
        interface = {"shape": (_PAGE,), "typestr": "|u1", "data": (address, False), "version": 2}
        page = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
        assert page.data_ptr() == address
        place = page[: tensor.nbytes] if request.param == "start" else page[-tensor.nbytes :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    yield place
    torch.cuda.synchronize()
    for reserved, address, memory in pages:
        call(driver.cuMemUnmap, address, _PAGE)
        call(driver.cuMemRelease, memory)
        call(driver.cuMemAddressFree, reserved, _RESERVED)


def test_dense(backend, fenced):
    check_dense(backend, *map(fenced, backend.qkv(37, 70)), causal=True)


def test_packed(backend, fenced):
    check_packed(backend, *map(fenced, backend.packed_qkv(75)), backend.offsets([3, 0, 72]), causal=True)


@pytest.mark.parametrize("page_size", [None, 16])
def test_cached(backend, fenced, page_size):
    lengths, options = [3, 45], {}
    caches = [filled_cache(backend, lengths, 48) for _ in range(2)]
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
    q = fenced(backend.normal(2, caches[0].shape[1], 3, 64))
    check_cached(backend, q, *map(fenced, caches), backend.indices(lengths), **options)
