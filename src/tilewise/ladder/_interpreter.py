"""Lets Triton 3.6's interpreter run a loop with computed bounds under a recent NumPy."""

from typing import Any

import triton


def mend_interpreter() -> None:
    """That interpreter calls `int` on an array of shape (1,), which NumPy 2.5 refuses."""
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
