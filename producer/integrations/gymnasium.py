"""Episode returns and lengths from a gymnasium environment, single or vector."""

import math
from time import monotonic
from typing import Any

import numpy as np

from runfold.config.extras import import_extra
from runfold.core.names import Key, metric_key
from runfold.core.numbers import without_torch
from runfold.producer.integrations.managed import LoadsOldPickles, ManagedProducer
from runfold.producer.producer import Producer

_gymnasium = import_extra("gymnasium")
_Wrapper: Any = _gymnasium.Wrapper
_VectorWrapper: Any = _gymnasium.vector.VectorWrapper
_NEXT_STEP = _gymnasium.vector.AutoresetMode.NEXT_STEP

_COPY_FLUSHES_AFTER_S = 0.25


def log_episodes(env: Any, metrics: Producer, *, key: Key = "episode") -> Any:
    """Wraps `env` so that each episode's `KEY/return` and `KEY/length` go to `metrics`."""
    if not isinstance(metrics, Producer):
        raise TypeError(f"metrics must be a Producer, not {type(metrics).__name__}")
    episodes = _Episodes(metrics, metric_key(key))
    if isinstance(env, _gymnasium.vector.VectorEnv):
        return VectorEpisodeLogger(env, episodes)
    if isinstance(env, _gymnasium.Env):
        return EpisodeLogger(env, episodes)
    raise TypeError(f"expected a gymnasium Env or VectorEnv, got {type(env).__name__}")


def _as_array(value: Any) -> Any:
    return np.asarray(without_torch(value))


class _Episodes(LoadsOldPickles):
    """Logs the episodes that a wrapper has counted."""

    def __init__(self, metrics: Producer, key: str) -> None:
        self.managed = ManagedProducer(None, {})
        self._metrics = metrics
        self._key = key
        self._flush_due = math.inf

    def log(self, total: Any, length: Any) -> None:
        self._metrics.log_value((self._key, "return"), total, reduce="percentiles")
        self._metrics.log_value((self._key, "length"), length, reduce="percentiles")
        # In an environment's own process, the Producer is a copy that no training loop flushes.
        if self._metrics._is_copy and self._flush_due == math.inf:
            self._flush_due = monotonic() + _COPY_FLUSHES_AFTER_S

    def flush_if_due(self) -> None:
        if monotonic() >= self._flush_due:
            self._flush_due = math.inf
            self._metrics.flush()


class EpisodeLogger(_Wrapper):  # type: ignore[misc]
    """Counts the episodes of one environment."""

    def __init__(self, env: Any, episodes: _Episodes) -> None:
        super().__init__(env)
        self._episodes = episodes
        self._return, self._length = 0.0, 0
        self._has_ended = False

    def reset(self, **kwargs: Any) -> Any:
        self._return, self._length, self._has_ended = 0.0, 0, False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        try:  # Cheaper than the shield, which is for when it fails.
            self._count(*outcome[1:4])
        except Exception:
            with self._episodes.managed.shield("logging episodes"):
                raise
        return outcome

    def _count(self, reward: Any, terminated: Any, truncated: Any) -> None:
        if self._has_ended:  # With no reset from outside, an Autoreset wrapper has just reset.
            self._return, self._length, self._has_ended = 0.0, 0, False
            return
        self._return += float(reward) if isinstance(reward, float) else _as_array(reward).item()
        self._length += 1
        if terminated or truncated:
            self._has_ended = True
            self._episodes.log(self._return, self._length)
        self._episodes.flush_if_due()


class VectorEpisodeLogger(_VectorWrapper):  # type: ignore[misc]
    """Counts the episodes of each environment of a vector."""

    def __init__(self, env: Any, episodes: _Episodes) -> None:
        super().__init__(env)
        self._episodes = episodes
        mode = _gymnasium.vector.AutoresetMode(env.metadata.get("autoreset_mode", _NEXT_STEP))
        self._resets_in_next_step = mode is _NEXT_STEP
        self._returns = np.zeros(env.num_envs)
        self._lengths = np.zeros(env.num_envs, dtype=np.int64)
        self._resetting = np.zeros(env.num_envs, dtype=bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        which = (options or {}).get("reset_mask", slice(None))  # The env takes it out of `options`.
        outcome = self.env.reset(seed=seed, options=options)
        with self._episodes.managed.shield("logging episodes"):
            self._returns[which] = self._lengths[which] = self._resetting[which] = 0
        return outcome

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(actions)
        with self._episodes.managed.shield("logging episodes"):
            self._count(*map(_as_array, outcome[1:4]))
        return outcome

    def _count(self, rewards: Any, terminated: Any, truncated: Any) -> None:
        stepped = ~self._resetting
        self._returns += np.where(stepped, rewards, 0.0)
        self._lengths += stepped
        ended = np.logical_or(terminated, truncated)
        for index in np.flatnonzero(ended):
            self._episodes.log(self._returns[index], self._lengths[index])
        self._returns[ended] = self._lengths[ended] = 0
        self._resetting = ended & self._resets_in_next_step
        self._episodes.flush_if_due()
