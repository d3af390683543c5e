"""The round of rows that score continuations: each context is fed once, and then forked in the cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from batchspec.cache.pages import common_length
from batchspec.engine.loop import Loop
from batchspec.engine.scoring import Scorer
from batchspec.model.modes import decoding
from batchspec.sampling.continuations import Branch, Scoring
from batchspec.sampling.sequence import Sequence

_MOST_BRANCHES = 64  # that are fed together


class _Tree(NamedTuple):
    row: Sequence
    scoring: Scoring
    trunk: Sequence  # what the cache knows in the row's place. It goes on along the last branch.

    def along(self, branch: Branch) -> list[int]:
        return self.row.tokens[: self.scoring.num_context_tokens] + branch.tokens

    @property
    def fork_position(self) -> int:
        """How many tokens all the branches are fed alike."""
        first, last = (tuple(self.scoring.branches[i].tokens[:-1]) for i in (0, -1))
        return self.scoring.num_context_tokens + common_length(first, last)


def with_forks(rows: list[Sequence]) -> list[Sequence]:
    """The rows as their memory is counted: one that has several branches needs room for two at a time."""
    return rows + [row for row in rows if row.scoring and len(row.scoring.branches) > 1]


@decoding()
def score_continuations(
    loop: Loop, rows: list[Sequence], make_room: Callable[[list[Sequence]], bool]
) -> None:
    """Scores the rows' continuations, and ends the rows. No draft has a part in it.

    `make_room` reserves memory for a fork of each of some rows, or says that there is too little.
    """
    cache, stats, shared = loop.cache, loop.meter.stats, loop.cache.num_shared_tokens
    loop.workspace.follow_stream(cache.model.device)
    scorer = Scorer(cache, loop.target.run, loop.exact, max(row.num_top_logprobs for row in rows))
    trees = list(map(_plant, rows))
    with loop.meter.stage("prefill"):
        _feed_trunks(scorer, trees)
        waiting = [(tree, branch) for tree in trees for branch in tree.scoring.branches]
        while waiting:
            count = _MOST_BRANCHES
            while not make_room([tree.row for tree, branch in waiting[:count] if _forks(tree, branch)]):
                count //= 2
            _feed_branches(scorer, waiting[:count])
            stats.peak_kv_bytes = max(stats.peak_kv_bytes, sum(each.nbytes for each in loop.caches))
            del waiting[:count]
    loop.meter.end_round()
    for row in rows:
        row.finish_reason = "stop"
        if row.conclude:
            row.conclude(row)
    stats.rounds += 1
    stats.num_prompt_tokens += sum(row.num_prompt_tokens for row in rows)
    stats.num_cached_prompt_tokens += cache.num_shared_tokens - shared
    stats.num_generated_tokens += sum(len(row.new_tokens) for row in rows)


def _plant(row: Sequence) -> _Tree:
    assert row.scoring
    for each in row.scoring.continuations:  # which a round that raised has left half scored
        each.logprobs, each.greedy, each.top_logprobs = [], [], []
    context = row.tokens[: row.scoring.num_context_tokens]
    # All of it counts as a prompt, as it would in one forward of the model.
    trunk = replace(row, tokens=context, num_prompt_tokens=row.max_length, prompt_logprobs=None)
    return _Tree(row, row.scoring, trunk)


def _forks(tree: _Tree, branch: Branch) -> bool:
    return branch is not tree.scoring.branches[-1]


def _feed_trunks(scorer: Scorer, trees: list[_Tree]) -> None:
    """Feeds each context, and then what its branches have in common if it has several."""
    scorer.decode({tree.trunk: tree.scoring.continuations for tree in trees})
    for tree in trees:
        tree.trunk.tokens = tree.along(tree.scoring.branches[-1])
    scorer.cache.roll_back([tree.trunk for tree in trees])
    forking = [tree for tree in trees if len(tree.scoring.branches) > 1]
    scorer.extend(
        {tree.trunk: tree.scoring.continuations for tree in forking},
        {tree.trunk: tree.fork_position for tree in forking},
    )


def _feed_branches(scorer: Scorer, branches: list[tuple[_Tree, Branch]]) -> None:
    fed: dict[Sequence, Branch] = {}
    for tree, branch in branches:
        row = tree.trunk
        if _forks(tree, branch):
            scorer.cache.fork(tree.trunk, row := replace(tree.trunk, tokens=tree.along(branch)))
        fed[row] = branch
    scorer.extend({row: fed[row].continuations for row in fed}, {row: len(row.tokens) - 1 for row in fed})
    for row in fed:
        scorer.cache.release(row)
