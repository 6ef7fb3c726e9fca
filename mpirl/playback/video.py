"""Writes frames to an MP4 or a GIF video, whose file appears only once it is complete."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from mpirl.errors import UsageError
from mpirl.files import writing
from mpirl.logger.formats import require_extra

MAX_GIF_PIXELS = 10**9  # over all frames, since they are kept in memory
_GIF_FPS = 50  # viewers slow down a GIF that asks for more
_LEAST_SIDE = 200  # a smaller frame is enlarged, which keeps its pixels sharp
_PALETTE_FRAMES = 16  # a GIF's colours are chosen from at most so many frames
FrameSink = Callable[[np.ndarray], None]  # adds a frame to a video


def check_video(path: Path) -> None:
    """Refuse a video file name of an unknown format, or one whose encoder is not installed."""
    if path.suffix.lower() == ".mp4":
        require_extra("av", "an MP4 video", "video")
    elif path.suffix.lower() != ".gif":
        raise UsageError(f"cannot write a video as {path.name}: use .mp4 or .gif")


@contextmanager
def recording(path: Path, fps: float) -> Iterator[FrameSink]:
    """Yield a function that adds a frame to the video at `path`, at the first frame's size."""
    check_video(path)
    with writing(path) as file:
        encoder = _Gif(file, fps) if path.suffix.lower() == ".gif" else _Mp4(file, fps)
        size = None

        def add(frame: np.ndarray) -> None:
            nonlocal size
            image = Image.fromarray(frame)
            factor = math.ceil(_LEAST_SIDE / min(image.size))
            image = ImageOps.scale(image, factor, Image.Resampling.NEAREST)
            size = size or image.size
            encoder.add(image if image.size == size else ImageOps.pad(image, size))

        yield add
        encoder.finish()


class _Mp4:
    """An encoder that writes frames to an H.264 video as they come."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        import av

        self._container = av.open(file, "w", format="mp4")
        self._stream = self._container.add_stream("h264", Fraction(fps).limit_denominator(1000))
        self._stream.pix_fmt = "yuv420p"  # the one that browsers play
        self._stream.thread_count = 1  # in training, the other cores belong to other ranks
        self._frames = 0

    def add(self, image: Image.Image) -> None:
        import av

        width, height = (side + side % 2 for side in image.size)  # that format needs even sides
        if not self._frames:
            self._stream.width = width
            self._stream.height = height
        frame = av.VideoFrame.from_image(image.crop((0, 0, width, height)))
        self._container.mux(self._stream.encode(frame))
        self._frames += 1

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


class _Gif:
    """An encoder that keeps frames in memory, and writes them as one GIF at the end."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._file = file
        self._fps = fps
        self._images: list[Image.Image] = []
        self._offered = 0

    def add(self, image: Image.Image) -> None:
        self._offered += 1
        if (self._offered - 1) * _GIF_FPS < len(self._images) * self._fps:
            return
        if len(self._images) * image.width * image.height > MAX_GIF_PIXELS:
            raise UsageError(
                f"a GIF of this size holds at most {len(self._images)} frames: "
                "write an .mp4, or use --frame_skip or --max_steps"
            )
        self._images.append(image)

    def finish(self) -> None:
        # With one palette and no dithering, what stands still neither flickers nor takes space.
        stride = math.ceil(len(self._images) / _PALETTE_FRAMES)
        samples = [np.asarray(image) for image in self._images[::stride]]
        palette = Image.fromarray(np.vstack(samples)[::2, ::2]).quantize(255)
        first, *rest = (
            im.quantize(palette=palette, dither=Image.Dither.NONE) for im in self._images
        )
        # A GIF counts in hundredths of a second. Rounding the ends keeps the whole length right.
        ends = np.round(np.arange(len(self._images) + 1) * 100 / min(self._fps, _GIF_FPS))
        durations = [10 * int(hundredths) for hundredths in np.diff(ends)]
        duration = durations if rest else durations[0]
        first.save(self._file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
