"""With `config.baton`, warpgroups start each block's products in a fixed order, which keeps them out of step."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx


@gluon.jit
def take_baton(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.baton:
        ptx.await_signal(GROUP)


@gluon.jit
def pass_baton(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.baton:
        ptx.signal((GROUP + 1) % config.groups)
