"""Plans and launches the kernel with both products in FP8, and any pass over v before it."""

from torch import Tensor

from tilewise._kernels.gluon.descriptors import Geometry
from tilewise._kernels.gluon.tickets import ticket_counter
from tilewise._kernels.shared.buffers import outline_of
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.listing import plan_masks
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import plan_schedule
from tilewise._kernels.shared.sequences import plan_pages
from tilewise._kernels.shared.statistics import Fill, Stats
from tilewise._kernels.shared.views import View, strides_of
from tilewise._kernels.sm90.forward.fp8.arranging import plan_arranging
from tilewise._kernels.sm90.forward.fp8.kernel import fp8_kernel
from tilewise._kernels.sm90.forward.fp8.tiles import fp8_config, sizes_of
from tilewise._kernels.sm90.forward.streams import streamed
from tilewise._problem import Problem, Tensors


def fp8_summary(problem: Problem, tensors: Tensors) -> str:
    sizes = sizes_of(problem)
    return f"Gluon kernel with both products in FP8, {64 * sizes.groups} queries by {sizes.keys} keys"


def plan_fp8(problem: Problem, tensors: Tensors, few: int) -> Fill:
    sizes, outline = sizes_of(problem), outline_of(tensors.q, problem.v_dim, problem.out_dtype)
    masks = plan_masks(problem, tensors, sizes.patch, lists_dense=False, reads_bits=False)
    config = fp8_config(problem, tensors, sizes, masks.traits)

    if sizes.loaded_slots:
        arranged, arrange, v = tensors, None, streamed(problem, tensors.v, config.keys, config.v_width)
    else:
        arranged, arrange = plan_arranging(problem, tensors, config.keys, config.v_width)
        v = Geometry(arranged.v, config.v_width, config.keys, ragged=False)
    q, k = (
        Geometry(tensors.q, 64, config.qk_width, problem.packed),
        streamed(problem, tensors.k, config.keys, config.qk_width),
    )
    o = Geometry(outline, 64, config.v_width, problem.packed)
    slides, out_strides = (q.slide, k.slide, v.slide, o.slide), strides_of(outline)
    shape, rule, pages, device = shape_of(problem), plan_rule(problem, arranged), plan_pages(tensors), problem.device
    tickets, schedule = plan_schedule(problem, tensors, sizes.patch, problem.heads, problem.qk_dim + problem.v_dim, few)
    programs = min(tickets, required_gpu(device).processors)
    launch = Launch(fp8_kernel, device, num_warps=4, maxnreg=sizes.registers, launch_pdl=True)

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        t = tensors if arrange is None else arrange(tensors)
        launch(
            programs, q.of(t.q), k.of(t.k), v.of(t.v), o.of(out), slides, View(out, *out_strides), stats, shape,
            schedule(t), ticket_counter(device), rule(t), pages(t), config,
        )  # fmt: skip

    return fill
