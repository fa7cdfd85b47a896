"""Where a picture lands in a model's input. Pairs are in the order height, width."""

from dataclasses import dataclass

from quantize_cli.data.preprocess.image_steps import ImageSteps, Size, Sizing


@dataclass(frozen=True)
class Landing:
    """The picture's point (y, x) is at (y, x) * scale + offset in the input."""

    picture: Size
    scaled: Size
    frame: Size
    """The size of the input."""
    offset: tuple[int, int] = (0, 0)
    """Negative where the picture is cropped."""
    fill: int | None = None
    """The grey level round the picture. None for zeros after normalization."""

    @property
    def scale(self) -> tuple[float, float]:
        return self.scaled[0] / self.picture[0], self.scaled[1] / self.picture[1]

    @property
    def covered(self) -> tuple[slice, slice]:
        """The rows and columns of the input that hold the picture."""
        rows, columns = (
            slice(max(0, start), min(end, start + length))
            for start, length, end in zip(self.offset, self.scaled, self.frame, strict=True)
        )
        return rows, columns


_LETTERBOX_GREY = 114  # As in Ultralytics and YOLOX.


def land(picture: Size, steps: ImageSteps) -> Landing:
    """All of the geometry: pixels are drawn by it, so labels can be mapped by it too."""
    if steps.sizing:
        return _by_sizing(picture, steps.sizing)
    frame = steps.size
    if frame is None:
        return Landing(picture, picture, picture)
    if steps.resize == "letterbox":
        zoom = min(_zooms(picture, frame))
        scaled = max(1, round(picture[0] * zoom)), max(1, round(picture[1] * zoom))
        return Landing(picture, scaled, frame, _half_gap(frame, scaled), _LETTERBOX_GREY)
    if steps.resize == "letterbox-corner":
        scaled = _scaled(picture, Sizing("within", frame))
        return Landing(picture, scaled, frame, fill=_LETTERBOX_GREY)
    if steps.resize == "pad":
        high, wide = _scaled(picture, Sizing("height", frame))
        return Landing(picture, (high, min(wide, frame[1])), frame)
    high, wide = round(frame[0] * steps.margin), round(frame[1] * steps.margin)
    if steps.resize == "crop":
        height, width = picture
        high, wide = max(high, wide * height // width), max(wide, high * width // height)
    return _cropped(picture, (max(1, high), max(1, wide)), frame)


def _by_sizing(picture: Size, sizing: Sizing) -> Landing:
    scaled = _scaled(picture, sizing)
    if sizing.crop:
        return _cropped(picture, scaled, sizing.crop)
    if sizing.pad:
        return Landing(picture, scaled, sizing.pad)
    high, wide = (edge + -edge % sizing.divisor for edge in scaled)
    return Landing(picture, scaled, (high, wide), _half_gap((high, wide), scaled))


def _cropped(picture: Size, scaled: Size, frame: Size) -> Landing:
    top, left = _half_gap(scaled, frame)
    return Landing(picture, scaled, frame, (-top, -left), fill=0)


def _scaled(picture: Size, sizing: Sizing) -> Size:
    """Each rule rounds as its source does, since one pixel more shifts all the others."""
    first = sizing.edges[0]
    step = sizing.multiple
    zooms = _zooms(picture, sizing.edges)
    match sizing.rule:
        case "keep":
            high, wide = picture
        case "height":
            high, wide = first, -(-first * picture[1] // picture[0])
        case "within":
            high, wide = (int(edge * min(zooms)) for edge in picture)
        case "longest":
            high, wide = (int(edge * (first / max(picture)) + 0.5) for edge in picture)
        case "shortest":
            high, wide = (edge - edge % step for edge in _by_shortest_edge(picture, sizing))
        case "exact":
            high, wide = (round(e * z / step) * step for e, z in zip(picture, zooms, strict=True))
        case "nearest":
            zoom = min(zooms, key=lambda zoom: abs(1 - zoom))
            high, wide = (round(edge * zoom / step) * step for edge in picture)
    return max(step, high), max(step, wide)


def _by_shortest_edge(picture: Size, sizing: Sizing) -> Size:
    short, long = sorted(picture)
    wanted, limit = sizing.edges
    exact = limit * short / long if limit and long / short * wanted > limit else wanted
    upright = picture[1] < picture[0]
    # A picture whose short edge is right stays as it is, though YOLOS scales an upright one.
    if round(exact) == short and not (upright and sizing.multiple > 1):
        return picture
    short, long = round(exact), int(exact * long / short)
    return (long, short) if upright else (short, long)


def _zooms(picture: Size, size: Size) -> tuple[float, float]:
    return size[0] / picture[0], size[1] / picture[1]


def _half_gap(outer: Size, inner: Size) -> tuple[int, int]:
    return (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2
