"""The memory estimate of a run that samples ahead of its updates, perhaps on devices of the sampler's own."""

import dataclasses
import functools
from dataclasses import dataclass

import jax

from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import sharding, transfer
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.sampling.sampler import Layout, Sampler
from rlhf_jax.tools.memory import Memory, Phase, Sizes

ON_SAMPLER = "sampler's devices"  # the name of the phase that runs on them


@dataclass(kw_only=True)
class PipelineMemory(Memory):
    """Adds the weights of the batches in flight. Until a step's update, there is one more copy of them."""

    samples_beside_update: bool  # True if episodes go on during the update, on the same devices

    @classmethod
    def of(cls, memory: Memory, environment: EnvironmentSettings) -> "PipelineMemory":
        in_background = environment.enabled and environment.concurrency > 0 and memory.hardware.hosts == 1
        return cls(**_inputs(memory), samples_beside_update=in_background and not memory.options.devices)

    @functools.cached_property
    def roles(self) -> dict[str, int]:
        return super().roles | {"weights in flight": self.options.lag * self._snapshot}

    @functools.cached_property
    def sizes(self) -> Sizes:
        """Under a lag, reward models run beside every phase, so their batches do not grow to fill memory."""
        sizes = super().sizes
        limited = [min(rows, x.rows) for rows, x in zip(sizes.reward, self.reward_models, strict=True)]
        return sizes._replace(reward=limited) if self.options.lag else sizes

    def sample(self, layout: Layout, limit: int) -> Phase:
        return _together(super().sample(layout, limit), self._latest, self._scoring)

    def _measure(self, rows: int) -> Phase:
        return _together(super()._measure(rows), self._latest, self._scoring)

    def reward(self, reward_model: ModelReward, limit: int) -> Phase:
        return _together(super().reward(reward_model, limit), self._latest)

    def _update(self, rows: int) -> Phase:
        beside = self.sample(*self.sampler_sizes) if self.samples_beside_update else self._scoring
        return _together(super()._update(rows), beside)

    @functools.cached_property
    def _scoring(self) -> Phase:
        """The largest pass of a reward model, which under a lag may run beside any other phase."""
        passes = [Memory.reward(self, x, x.rows) for x in self.reward_models if self.options.lag]
        return max(passes, key=sum, default=Phase(0))

    @property
    def _latest(self) -> Phase:
        return Phase(0, weights=self._snapshot)

    def phases(self) -> dict[str, Phase]:
        if not self.options.devices:
            return super().phases()
        with sharding.abstract_mesh(self.sampler_shape):
            staged = max(map(sharding.device_bytes, self.sent))
            own = self._of_sampler.sample(*self._of_sampler.sampler_sizes)
        return super().phases() | {"send": Phase(self.state, self._snapshot + staged), ON_SAMPLER: own}

    @functools.cached_property
    def sampler_shape(self) -> tuple[int, int, int]:
        return transfer.sampler_shape(self.options.devices, self.hardware.hosts)

    @functools.cached_property
    def own_sampler(self) -> Sampler:
        """The sampler, with the sizes that fit its own devices. Validation samples on the other devices."""
        with sharding.abstract_mesh(self.sampler_shape):
            layout, rows = self._of_sampler.sampler_sizes
        return dataclasses.replace(self.trainer.sampler, layout=layout, max_rows=rows, keeps_encoding=False)

    @functools.cached_property
    def sent(self) -> tuple[Params, Params]:
        """The shapes of the frozen and the trained weights as the sampler's devices receive them."""
        weights = self.networks.roles.for_sampling(self.frozen, self.trained)
        return tuple({k: jax.eval_shape(self.model.cast, x) for k, x in part.items()} for part in weights)  # type: ignore[return-value]

    @functools.cached_property
    def _of_sampler(self) -> Memory:
        """The estimate for the sampler's own devices, whose mesh must be current."""
        memory = Memory(**_inputs(self))
        memory.frozen, memory.trained = self.sent
        frozen, trained = map(sharding.device_bytes, self.sent)
        memory.roles = {"policy": frozen + (self.options.lag + 1) * trained}  # one for each waiting batch
        return memory

    @property
    def in_flight(self) -> list[Params]:
        """The shapes of the copies of the weights that a step holds before its update."""
        return [self.networks.roles.for_sampling(self.frozen, self.trained)[1]] * (self.options.lag + 1)

    @property
    def _snapshot(self) -> int:
        return sharding.device_bytes(self.in_flight[0])


def _inputs(memory: Memory) -> dict:
    return {x.name: getattr(memory, x.name) for x in dataclasses.fields(Memory) if x.init}


def _together(*phases: Phase) -> Phase:
    """Adds up phases that run at the same time. They share the first one's state."""
    return Phase(*map(sum, zip(*phases, strict=True)))._replace(state=phases[0].state)
