"""What the benchmark's plots and the ladder's share."""

import io
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tilewise._tools import files, text
from tilewise._tools.bench.errors import UserError

MAX_PANELS = 100
_LONGEST_LABEL = 200


def literal(name: str) -> str:
    """Matplotlib reads mathematics between dollars, and leaves out of a legend what starts with an underscore."""
    shown = text.printable(name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…")
    return "\N{ZERO WIDTH SPACE}" * shown.startswith("_") + shown.replace("$", r"\$")


def panels(figure: Figure, *grid: int, **options: Any) -> Any:
    """Rows of axes. The image grows with them, so their number is limited."""
    if math.prod(grid) > MAX_PANELS:
        raise UserError(
            f"a figure would have {math.prod(grid)} panels, and the limit is {MAX_PANELS}; plot fewer shapes"
        )
    return figure.subplots(*grid, squeeze=False, **options)


def save(figure: Figure, path: Path, **options: Any) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:], **options)
    files.write(path, image.getvalue())
