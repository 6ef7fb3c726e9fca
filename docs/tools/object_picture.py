"""Draws docs/images/objects.png: a start of each kind of task with an object."""

from pathlib import Path

import matplotlib.pyplot as plt

from mpirl.playback.rendering import check_drawing, make_drawing_env, take_frame

TASKS = (
    *("PointPush", "PointPushFar", "PointPushTwo", "FetchPush", "FetchPickAndPlace", "FetchSlide"),
    *("FetchStack3", "FetchHandOver", "FetchLongBar"),
    *("HandBlockRotate", "HandEggFull", "HandPenRotate"),
)

if __name__ == "__main__":
    figure, panels = plt.subplots(2, 6, figsize=(12, 4.6), layout="constrained")
    for name, panel in zip(TASKS, panels.flat, strict=True):
        with make_drawing_env(f"mpirl/{name}-v0", {}) as env:
            check_drawing(env)
            panel.imshow(take_frame(env))
        panel.set_title(name)
        panel.set_axis_off()
    figure.savefig(Path(__file__).parents[1] / "images/objects.png", dpi=90)
