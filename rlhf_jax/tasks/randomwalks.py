"""trlX's random-walks task: learn the shortest paths to a graph's goal node from random walks.

Each token is a node, and node 0 is both the goal and EOS. Path lengths count nodes, not edges.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlhf_jax.data.layouts import Row
from rlhf_jax.tasks.task import Task

NODES, MAX_LENGTH, WALKS, EDGE_SHARE, FAILURE = 21, 10, 1000, 0.1, -100.0


class Graph(NamedTuple):
    edges: np.ndarray  # edges[a, b] is true if there is an edge from node a to node b
    walks: list[list[int]]

    def shortest(self) -> np.ndarray:
        """Returns the length of the shortest path from each node to the goal, capped at MAX_LENGTH."""
        lengths = np.where(np.arange(NODES) == 0, 1, MAX_LENGTH)
        for _ in range(MAX_LENGTH):
            lengths = np.minimum(lengths, 1 + np.where(self.edges, lengths, MAX_LENGTH).min(-1))
        return lengths

    def length(self, path: Sequence[int]) -> int | None:
        """Returns the number of nodes in `path` up to and including the goal.

        Returns None if the path uses a missing edge, or does not reach the goal within MAX_LENGTH nodes.
        """
        if 0 not in (path := list(path[:MAX_LENGTH])):
            return None
        path = path[: path.index(0) + 1]
        return len(path) if max(path) < NODES and self.edges[path[:-1], path[1:]].all() else None

    def optimality(self, path: Sequence[int]) -> float | None:
        """Scores a path from 0 (does not reach the goal) to 1 (is a shortest path).

        Returns None if even the shortest path from its start node has MAX_LENGTH nodes or more.
        """
        best = self.shortest()[path[0]]
        if best == MAX_LENGTH:
            return None
        return float(MAX_LENGTH - (self.length(path) or MAX_LENGTH)) / (MAX_LENGTH - best)


@functools.cache
def graph(seed: int = 1000) -> Graph:
    """Generates the same graph and walks as trlX does for this seed."""
    random, edges = np.random.RandomState(seed), np.zeros((NODES, NODES), bool)
    while not edges.any(-1).all():
        edges = (random.rand(NODES, NODES) > 1 - EDGE_SHARE) & ~np.eye(NODES, dtype=bool)
    edges[0] = np.arange(NODES) == 0
    walks = []
    for _ in range(WALKS):
        walk = [0]
        while not walk[0]:
            walk = [random.randint(NODES)]
        while walk[-1] and len(walk) < MAX_LENGTH:
            walk.append(int(random.choice(np.flatnonzero(edges[walk[-1]]))))
        walks.append(walk)
    return Graph(edges, walks)


def rows(split: str) -> list[Row]:
    """Returns the data: random walks and their rewards to train on, or start nodes as validation prompts."""
    if split != "train":
        return [{"input_ids": [start]} for start in range(1, NODES)]
    lengths = [(walk, graph().length(walk)) for walk in graph().walks]
    return [{"input_ids": walk, "reward": -float(length) if length else FAILURE} for walk, length in lengths]


def forbidden() -> np.ndarray:
    return ~graph().edges


def optimality(
    input_ids: list[list[int]], completion_ids: list[list[int]], **_: object
) -> list[float | None]:
    return [graph().optimality(ids[:1] + path) for ids, path in zip(input_ids, completion_ids, strict=True)]


TASK = Task(lambda row, count_tokens, limit: (row, False), {"optimality": optimality})
