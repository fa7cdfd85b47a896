"""What is done to a picture on its way into a model."""

from dataclasses import dataclass, replace
from typing import Literal

from PIL.Image import Resampling

from quantize_cli.recipe.options import Resize

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class Sizing:
    """A way to size pictures that `size`, `resize` and `margin` cannot express."""

    rule: Literal["keep", "exact", "within", "nearest", "shortest", "longest", "height"]
    """`within` fits inside the edges; `nearest` meets the one that changes the picture less."""
    edges: Size = (0, 0)
    """Height and width; for `shortest`, that edge and the other's limit (0 for none)."""
    multiple: int = 1
    """Of both scaled edges. `shortest` rounds down to it, and the others to the nearest."""
    crop: Size | None = None
    """Cut from the centre."""
    pad: Size | None = None
    """Reached with zeros right and below, after normalization."""
    divisor: int = 1
    """Of the input's edges, reached with zeros all round, after normalization."""

    def framed(self, size: Size) -> "Sizing | None":
        """The same for an input of this size. None if the size follows from the picture's."""
        frame = self.crop or self.pad
        if frame is None:
            return None
        zooms = size[0] / frame[0], size[1] / frame[1]
        if self.rule not in ("exact", "within"):
            zoom = max(zooms) if self.crop else min(zooms)
            zooms = zoom, zoom
        first, second = (e and max(1, round(e * z)) for e, z in zip(self.edges, zooms, strict=True))
        return replace(self, edges=(first, second), crop=self.crop and size, pad=self.pad and size)

    def __str__(self) -> str:
        first, second = self.edges
        text = {
            "keep": "own size",
            "exact": f"stretch to {first}x{second}",
            "within": f"fit inside {first}x{second}",
            "nearest": f"height {first} or width {second}",
            "shortest": f"shortest edge {first}"
            + (f", longest at most {second}" if second else ""),
            "longest": f"longest edge {first}",
            "height": f"height {first}, own width",
        }[self.rule]
        text += f", in multiples of {self.multiple}" if self.multiple > 1 else ""
        text += ", crop" if self.crop else ""
        return text + (", pad" if self.pad or self.divisor > 1 else "")


@dataclass(frozen=True)
class ImageSteps:
    """Values become (pixel * scale - mean) / std, with mean and std in the model's order."""

    size: Size | None = None
    resize: Resize = "stretch"
    margin: float = 1.0
    """How much larger than `size` the picture is made before its centre is cut out."""
    resample: Resampling = Resampling.BILINEAR
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    gray: bool = False
    sizing: Sizing | None = None
    """Takes the place of `size`, `resize` and `margin`."""
    on_white: bool = False
    """Lay transparent pictures on white, where otherwise alpha is dropped."""

    def at(self, size: Size | None) -> "ImageSteps":
        """For an input of this size, with no `sizing` if the other fields give the same pixels."""
        sizing = self.sizing and size and self.sizing.framed(size)
        if sizing and sizing.crop:
            high, wide = (round(edge * self.margin) for edge in sizing.crop)
            stretched = "stretch", "exact", (high, wide)
            covered = "crop", "shortest", (high, 0) if high == wide else None
            if (self.resize, sizing.rule, sizing.edges) in (stretched, covered):
                sizing = None
        return replace(self, size=size, sizing=sizing)

    def __str__(self) -> str:
        colours = "grey" if self.gray else "BGR" if self.bgr else "RGB"
        mean, std = (",".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        units = f"0-{255 * self.scale:.4g}"
        return f"{self.sizing or self.resize}, {colours}, pixels in {units}, mean {mean}, std {std}"
