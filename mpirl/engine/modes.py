"""Keeps a learner's networks in torch's eval mode, except during its updates."""

from typing import Any

from torch import nn

from mpirl.engine.learner_state import SavesAttributes, reachable_from
from mpirl.nets.dropout import draw_dropout_by_worker


class TrainMode:
    """A context manager that puts a learner's networks in train mode for its updates.

    Target networks, and whatever else the learner put in eval mode, stay in eval mode. From this
    object's creation on, all are in eval mode outside it: for acting, tests and saving.
    """

    def __init__(self, learner: SavesAttributes) -> None:
        self._learner = learner
        self._networks: list[nn.Module] = []  # the learner's own attributes
        self.modules: list[nn.Module] = []  # all within the learner, at any depth
        self._find_modules()
        self._leave_train_mode()

    def __enter__(self) -> None:
        # The attributes are set directly, since `nn.Module.__setattr__` is slow.
        for attributes in self._training:
            attributes["training"] = True

    def __exit__(self, *_: object) -> None:
        self.notice_new_networks()
        self._leave_train_mode()

    def notice_new_networks(self) -> None:
        """Extend the train/eval switching to networks that the learner has newly made."""
        if self._present_networks() != self._networks:
            self._find_modules()

    def _present_networks(self) -> list[nn.Module]:
        return [part for part in vars(self._learner).values() if isinstance(part, nn.Module)]

    def _find_modules(self) -> None:
        self._networks = self._present_networks()
        parts = (part for _, part in reachable_from(self._learner))
        self.modules = [part for part in parts if isinstance(part, nn.Module)]
        draw_dropout_by_worker(self.modules)

    def _leave_train_mode(self) -> None:
        self._training: list[dict[str, Any]] = [
            vars(module) for module in self.modules if module.training
        ]
        for attributes in self._training:
            attributes["training"] = False
