"""Small environments with masks, actions of several parts, images, hidden state, and teams."""

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from pettingzoo import ParallelEnv
from toy_envs import PointChoice, PointGoal

MASK_WAYS = "info", "observation", "method"


class Masking(gymnasium.Wrapper):
    """Forbids some choices at random in each step, and fails if one of them is taken."""

    def __init__(self, env, way="info"):
        super().__init__(env)
        self.way = way
        space = env.action_space
        is_binary = isinstance(space, spaces.MultiBinary)
        self.counts = (
            [2] * space.n
            if is_binary
            else np.ravel(getattr(space, "nvec", None) if space.shape else space.n)
        )
        if way == "method":
            self.action_masks = lambda: self.mask.astype(bool)
        if way == "observation":
            own = env.observation_space
            parts = dict(own) if isinstance(own, spaces.Dict) else {"observation": own}
            mask = spaces.Box(0, 1, (sum(self.counts),), np.int8)
            self.observation_space = spaces.Dict(parts | {"action_mask": mask})

    def reset(self, *, seed=None, options=None):
        return self.masked(*self.env.reset(seed=seed, options=options))

    def step(self, action):
        chosen = np.ravel(action - getattr(self.action_space, "start", 0))
        assert all(part[choice] for part, choice in zip(self.parts, chosen, strict=True))
        observation, *outcome, info = self.env.step(action)
        observation, info = self.masked(observation, info)
        return observation, *outcome, info

    def masked(self, observation, info):
        rng = self.np_random
        self.parts = [
            (rng.random(n) < 0.5) | (np.arange(n) == rng.integers(n)) for n in self.counts
        ]
        self.mask = np.concatenate(self.parts).astype(np.int8)
        if self.way == "observation":
            parts = observation if isinstance(observation, dict) else {"observation": observation}
            return parts | {"action_mask": self.mask}, info
        return observation, info | ({"action_mask": self.mask} if self.way == "info" else {})


class Highest(gymnasium.Env):
    """A step pays its action over 5. Under `Masking`, chance gets 0.5 and the best 0.87."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), action / 5, False, False, {}


def highest(way="info"):
    return wrappers.TimeLimit(Masking(Highest(), way), 10)


class Copy(gymnasium.Env):
    """A step pays 1 if every part of its action is the one that the observation shows."""

    def __init__(self, binary=False):
        several = spaces.MultiDiscrete([[3, 2]], start=[[-1, 5]])
        self.observation_space = self.action_space = spaces.MultiBinary(3) if binary else several

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space.seed(seed)
        self.shown = self.action_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, float((action == self.shown).all()), True, False, {}


class Recall(gymnasium.Env):
    """The first observation shows which action pays 1 in the last of `length` steps."""

    def __init__(self, length=4):
        self.length = length
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        seen = np.float32([0, self.t / self.length])
        return seen, float(over and action == self.cue), over, False, {}


def picture_of(position, side, dtype=np.uint8):
    """An image [side, side, 1] with a bright square at a position within [-1, 1]."""
    image, size = np.zeros((side, side, 1), dtype), max(side // 8, 1)
    row, column = np.rint((np.clip(position, -1, 1) + 1) / 2 * (side - size)).astype(int)
    image[row : row + size, column : column + size] = 255 if dtype == np.uint8 else 1
    return image


class CameraReach(gymnasium.Env):
    """A point, whose position is observed, is to move to a target that only a camera shows.

    A step costs the distance. In an episode, standing still costs 8.4 and the best policy 0.9.
    """

    def __init__(self, side=32):
        self.side, self.action_space = side, spaces.Box(-1, 1, (2,))
        camera = spaces.Box(0, 255, (side, side, 1), np.uint8)
        self.observation_space = spaces.Dict(camera=camera, position=spaces.Box(-1, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.target), self.t = self.np_random.uniform(-0.8, 0.8, (2, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.t = np.clip(self.position + 0.3 * action, -1, 1), self.t + 1
        distance = np.linalg.norm(self.position - self.target)
        return self.observe(), -distance, False, self.t == 10, {"is_success": distance < 0.15}

    def observe(self):
        return {"camera": picture_of(self.target, self.side), "position": np.float32(self.position)}


class Filmed(gymnasium.ObservationWrapper):
    """Adds to a point's observation a picture of its position."""

    def __init__(self, env, side=8, dtype=np.uint8):
        super().__init__(env)
        self.side, self.dtype = side, np.dtype(dtype)
        camera = spaces.Box(0, 255 if self.dtype == np.uint8 else 1, (side, side, 1), self.dtype)
        self.observation_space = spaces.Dict(dict(env.observation_space) | {"camera": camera})

    def observation(self, seen):
        return seen | {"camera": picture_of(seen["observation"], self.side, self.dtype)}


class PointParts(PointGoal):
    """It goes back, nowhere or forth along each axis."""

    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = spaces.MultiDiscrete([3, 3], start=[-1, -1])


class NestedGoals(PointGoal):
    """Each goal is a dict of its two coordinates."""

    def __init__(self, **options):
        super().__init__(**options)
        number = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        goal = spaces.Dict(y=number, x=number)
        own = self.observation_space["observation"]
        self.observation_space = spaces.Dict(observation=own, achieved_goal=goal, desired_goal=goal)

    def observe(self):
        seen = super().observe()
        goals = ("achieved_goal", "desired_goal")
        return seen | {key: {"y": seen[key][1:], "x": seen[key][:1]} for key in goals}

    def compute_reward(self, achieved, desired, info):
        joined = (np.concatenate([goal["x"], goal["y"]], axis=-1) for goal in (achieved, desired))
        return super().compute_reward(*joined, info)


def point(moves="box", camera=0, dtype="uint8", masks=None, frames=0, **options):
    """The point task of `toy_envs`, with any of the things that this file is about."""
    kinds = {"box": PointGoal, "choice": PointChoice, "parts": PointParts, "nested": NestedGoals}
    env = wrappers.TimeLimit(kinds[moves](**options), 20)
    env = Filmed(env, camera, dtype) if camera else env
    env = wrappers.FrameStackObservation(env, frames) if frames else env
    return Masking(env, masks) if masks else env


def points(num_envs, mode="NextStep", **options):
    return gymnasium.vector.SyncVectorEnv(
        [lambda: point(**options)] * num_envs, autoreset_mode=mode
    )


class Clocks(gymnasium.vector.VectorEnv):
    """Rows in one array. Each observes its episode's length, from 1 to 4, and its steps so far.

    A step pays 2 and its action's sign. An even length terminates, and an odd one is truncated.
    """

    calls = 0  # of `step`, on any instance with several rows

    def __init__(self, num_envs, mode="NextStep", obeys_mask=True):
        self.num_envs, self.mode, self.obeys_mask = num_envs, mode, obeys_mask
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = spaces.Box(0, 4, (2,))
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.state, self.ended = np.zeros((num_envs, 2), np.float32), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rows = (options or {}).get("reset_mask") if self.obeys_mask else None
        self.begin(np.ones(self.num_envs, bool) if rows is None else rows)
        return self.state, {}

    def begin(self, rows):
        self.state[rows, 0], self.state[rows, 1] = self.np_random.integers(1, 5, rows.sum()), 0
        self.ended = self.ended & ~rows

    def step(self, actions):
        Clocks.calls += self.num_envs > 1
        assert self.mode == "NextStep" or not self.ended.any()
        idle = self.ended
        self.state[:, 1] += 1
        self.begin(idle)
        length, steps = self.state.T.copy()
        self.ended = ended = length == steps
        info = {"is_success": length == 4, "_is_success": ended}
        if self.mode == "SameStep":
            info = {"final_obs": self.state.copy(), "final_info": info, "_final_info": ended}
            self.begin(ended)
        reward = np.where(idle, 0, 2 + np.sign(actions[:, 0]))
        return self.state, reward, ended & (length % 2 == 0), ended & (length % 2 == 1), info


class Mimics(ParallelEnv):
    """Each agent sees a level of its own, and pays its action's distance from it.

    With `early`, the first agent leaves after two steps. Discrete actions are the three levels.
    """

    metadata = {"name": "mimics"}  # noqa: RUF012
    possible_agents = ("zoe", "al", "max")

    def __init__(self, discrete=False, early=False, masks=False, odd=None):
        self.discrete, self.early, self.masks, self.odd = discrete, early, masks, odd

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2 if (self.odd, agent) == ("sight", "al") else 1,))

    def action_space(self, agent):
        is_discrete = self.discrete != ((self.odd, agent) == ("actions", "al"))
        return spaces.Discrete(3, start=-1) if is_discrete else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.t = np.random.default_rng(seed), list(self.possible_agents), 0
        return self.draw()

    def step(self, actions):
        assert list(actions) == sorted(self.agents)
        assert all(self.action_space(agent).contains(own) for agent, own in actions.items())
        assert not self.masks or all(self.allowed[a][own + 1] for a, own in actions.items())
        rewards = {a: -abs(np.ravel(own)[0] - self.levels[a]) for a, own in actions.items()}
        self.t += 1
        left = {a: self.early and self.t == 2 and a == "zoe" for a in self.agents}
        cut = dict.fromkeys(self.agents, self.t == 5)
        seen, infos = self.draw()
        self.agents = [agent for agent in self.agents if not (left[agent] or cut[agent])]
        return seen, rewards, left, cut, infos

    def draw(self):
        self.levels = {agent: self.rng.integers(-1, 2) for agent in self.agents}
        seen = {
            a: np.full(self.observation_space(a).shape, level, np.float32)
            for a, level in self.levels.items()
        }
        self.allowed = {agent: self.rng.permutation([1, 1, 0]) for agent in self.agents}
        infos = {a: {"is_success": False} for a in self.agents}
        for agent in self.agents if self.masks else ():
            infos[agent]["action_mask"] = self.allowed[agent]
        return seen, infos
