"""Tasks with images, hidden state and many rows, on which mpirl and its peers get equal work.

Both import it, each in its own environment.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv


def cartpole_without_velocities() -> gymnasium.Env:
    """Make CartPole-v1 with only the cart's position and the pole's angle observed."""
    env = gymnasium.make("CartPole-v1")
    space = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], space)


def cartpoles(num_envs: int) -> gymnasium.vector.VectorEnv:
    """Make gymnasium's CartPole that holds all its rows in one array."""
    return CartPoleVectorEnv(num_envs)


class CameraReach(gymnasium.Env):
    """A point, whose position is observed, is to move to a target that only a camera shows.

    A step costs the distance. An episode has 10 steps, and succeeds if it ends within 0.15.
    """

    def __init__(self, side: int = 48) -> None:
        self.side, self.action_space = side, spaces.Box(-1, 1, (2,))
        camera = spaces.Box(0, 255, (3, side, side), np.uint8)
        self.observation_space = spaces.Dict(camera=camera, position=spaces.Box(-1, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.target), self.steps = self.np_random.uniform(-0.8, 0.8, (2, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.steps = np.clip(self.position + 0.3 * action, -1, 1), self.steps + 1
        distance = float(np.linalg.norm(self.position - self.target))
        return self.observe(), -distance, False, self.steps == 10, {"is_success": distance < 0.15}

    def observe(self) -> dict[str, np.ndarray]:
        image, size = np.zeros((3, self.side, self.side), np.uint8), self.side // 8
        for colour, place in enumerate((self.target, self.position)):
            row, column = np.rint((place + 1) / 2 * (self.side - size)).astype(int)
            image[colour, row : row + size, column : column + size] = 255
        return {"camera": image, "position": self.position.astype(np.float32)}


class Maze(gymnasium.Env):
    """A winding corridor in which only the last cell, 38 moves from the first, gives a reward.

    The agent observes the number of its cell, or with `picture` an image of the maze from above.
    """

    ROWS = (
        "S........",
        "########.",
        ".........",
        ".########",
        ".........",
        "########.",
        "G........",
    )
    MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
    STEPS = 100

    def __init__(self, picture: bool = False) -> None:
        self.cells = np.pad(np.array([list(row) for row in self.ROWS]), 1, constant_values="#")
        self.picture, self.action_space = picture, spaces.Discrete(len(self.MOVES))
        self.observation_space = spaces.Discrete(self.cells.size)
        if picture:
            self.observation_space = spaces.Box(0, 255, (*self.cells.shape, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = (1, 1), 0
        return self.observe(), {}

    def step(self, action):
        (row, column), (down, right) = self.place, self.MOVES[action]
        if self.cells[row + down, column + right] != "#":
            self.place = row + down, column + right
        self.steps += 1
        is_out = bool(self.cells[self.place] == "G")
        ending = is_out, self.steps == self.STEPS
        return self.observe(), float(is_out), *ending, {"is_success": is_out, "row": self.place[0]}

    def observe(self) -> np.ndarray:
        if not self.picture:
            return np.ravel_multi_index(self.place, self.cells.shape)
        image = np.where(self.cells == "#", 100, 0).astype(np.uint8)
        image[self.place] = 255
        return image[..., None]
